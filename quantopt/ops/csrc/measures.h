// One moment's new values for a tile, and the statistics of each block that its grid is chosen
// from.
#pragma once

#include "codecs.h"
#include "tiles.h"

namespace quantopt {
namespace {

template <Kind kKind>
class Measures {
  using Stats = Statistics<kKind>;

 public:
  alignas(64) float values[kScratchValues];

  // Takes a block's statistics, lane by lane.
  QUANTOPT_INLINE void Set(int block, const Stats& s) {
    largest_[block] = I32(s.largest);
    if (Stats::kHasLeast) least_[block] = I32(s.least);
    if (Stats::kHasMean) exponents_[block] = s.exponents;
  }

  // Returns the statistics of up to kLanes blocks from `first` on, one in each lane. It repairs
  // values that are not finite, and marks blocks with those or with zeros as `unusual`.
  QUANTOPT_INLINE Stats Collect(const Tile& tile, int first, int bits, I32& unusual) {
    for (int b = tile.blocks; b < first + kLanes; ++b) Set(b, Stats());
    Stats all = Reduce(first);
    all.nonzero = tile.lengths(first);
    const I32 bad = all.largest >= uint32_t(kHugeBits);
    unusual = bad | (all.least == 0);
    const I32 octaves = I32(all.largest >> 23) - I32(all.least >> 23);
    const I32 again = unusual & (all.largest > 0);
    if (!IsSigned(kKind)) {
      const uint32_t wide = LaneBits((octaves > MostOctaves(bits)) & ~unusual);
      if (wide) all.exponents = Exponents(tile, first, wide);
    }
    if (__builtin_expect(LaneBits(again), 0)) MeasureAgain(tile, first, again, bad, all);
    all.nonzero &= all.largest > 0;
    return all;
  }

  // For the `wanted` blocks from `first` on, sums the squares of their exponents less `means`.
  __attribute__((noinline)) I32 Squares(const Tile& tile, int first, I32 means, I32 wanted) const {
    I32 sums[kLanes] = {};
    for (int lane = 0; lane < kLanes && first + lane < tile.blocks; ++lane) {
      const int start = tile.offsets[first + lane], length = tile.length(first + lane);
      for (int i = 0; wanted[lane] && i < length; i += kLanes) {
        const I32 magnitude = MagnitudeBits(Load<F32>(values + start + i));
        const I32 off = (magnitude >> 23) - means[lane];
        sums[lane] += (off * off) & (magnitude > 0) & (LaneNumbers() < length - i);
      }
    }
    return ReduceEach(sums, Sum);
  }

 private:
  static constexpr auto Sum = [](I32 a, I32 b) { return a + b; };

  QUANTOPT_INLINE Stats Reduce(int first) const {
    Stats all;
    all.largest =
        U32(ReduceEach(largest_ + first, [](I32 a, I32 b) { return I32(Max(U32(a), U32(b))); }));
    if (!Stats::kHasLeast) return all;
    all.least =
        U32(ReduceEach(least_ + first, [](I32 a, I32 b) { return I32(Min(U32(a), U32(b))); }));
    if (Stats::kHasMean) all.exponents = ReduceEach(exponents_ + first, Sum);
    return all;
  }

  // Sums the exponents of the blocks from `first` on that have a bit in `lanes`.
  __attribute__((noinline)) I32 Exponents(const Tile& tile, int first, uint32_t lanes) const {
    I32 sums[kLanes] = {};
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes), end = tile.offsets[first + lane + 1];
      int i = tile.offsets[first + lane];
      I32 sum = {};
      for (; i + kLanes < end; i += kLanes) sum += Load<I32>(values + i) >> 23;
      sums[lane] = sum + (Load<I32>(values + i) >> 23 & (LaneNumbers() < end - i));
    }
    return ReduceEach(sums, Sum);
  }

  // Replaces the `wanted` lanes of `all` with statistics that leave out zeros and `bad` values.
  __attribute__((noinline)) void MeasureAgain(const Tile& tile, int first, I32 wanted, I32 bad,
                                              Stats& all) {
    I32 exponents[kLanes] = {}, nonzero[kLanes] = {};
    for (uint32_t lanes = LaneBits(wanted); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes), b = first + lane;
      const Stats stats = Measure(values + tile.offsets[b], tile.length(b), bad[lane]);
      Set(b, stats);
      exponents[lane] = stats.exponents, nonzero[lane] = stats.nonzero;
    }
    const Stats found = Reduce(first);
    all.largest = found.largest, all.least = found.least;
    all.exponents = wanted ? ReduceEach(exponents, Sum) : all.exponents;
    all.nonzero = wanted ? ReduceEach(nonzero, Sum) : all.nonzero;
  }

  // Returns the statistics of a block's finite values other than zero. With `repair`, it also
  // turns NaN into zero and infinities into the largest finite magnitude.
  static Stats Measure(float* values, int length, bool repair) {
    Stats stats;
    for (int i = 0; i < length; i += kLanes) {
      I32 magnitude = MagnitudeBits(Load<F32>(values + i));
      stats.AddAny(magnitude, (magnitude < kHugeBits) & (LaneNumbers() < length - i));
    }
    if (!repair) return stats;
    uint32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = Max<uint32_t>(largest, stats.largest[lane]);
    for (int i = 0; i < length; ++i) {
      uint32_t bits = Load<uint32_t>(values + i), magnitude = bits & 0x7FFFFFFF;
      if (magnitude >= uint32_t(kHugeBits)) magnitude = magnitude > 0x7F800000 ? 0 : largest;
      Store(values + i, IsSigned(kKind) ? (bits & 0x80000000) | magnitude : magnitude);
    }
    return stats;
  }

  I32 largest_[kTileBlocks], least_[kTileBlocks] = {}, exponents_[kTileBlocks] = {};
};

}  // namespace
}  // namespace quantopt
