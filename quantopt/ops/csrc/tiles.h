// A tile is a run of whole blocks that fits in the L1 cache. This file cuts a job into tiles, and
// moves one moment of a tile between its codes and float32 scratch.
#pragma once

#include "codecs.h"
#include "floats.h"
#include "job.h"

namespace quantopt {
namespace {

constexpr int kTileValues = 1024;  // A larger block is a tile by itself.
constexpr int kTileBlocks = 16;
constexpr int kScratchValues = kMaxBlock + 2 * kLanes;  // Blocks may run over by a vector.

struct Tile {
  int64_t first_block;
  int64_t start;         // Of its values in the leaf.
  int64_t packed_start;  // Of its bytes, where two codes share one.
  int blocks = 0;
  int packed_size = 0;
  int offsets[kTileBlocks + 1] = {};  // Where each block starts in the tile, and the last ends.

  Tile(const Job& job, int64_t first) : first_block(first) {
    int64_t per_segment = (job.segment + job.block - 1) / job.block;
    column_ = first % per_segment * job.block;
    start = first / per_segment * job.segment + column_;
    packed_start = first / per_segment * ((job.segment + 1) / 2) + column_ / 2;
  }

  int size() const { return offsets[blocks]; }
  int length(int block) const { return offsets[block + 1] - offsets[block]; }

  // Moves on to the next blocks before `last`. Returns false if there are none.
  QUANTOPT_INLINE bool Advance(const Job& job, int64_t last) {
    first_block += blocks;
    start += size();
    packed_start += packed_size;
    packed_size = 0;
    int most = int(Min<int64_t>(last - first_block, kTileBlocks)), end = 0;
    for (blocks = 0; blocks < most; offsets[++blocks] = end) {
      int next = int(Min(job.block, job.segment - column_));
      if (blocks > 0 && end + next > kTileValues) break;
      end += next;
      packed_size += (next + 1) / 2;
      column_ = column_ + next == job.segment ? 0 : column_ + next;
    }
    return blocks > 0;
  }

 private:
  int64_t column_;  // Where the next block starts in its segment.
};

// Asks for an array's memory ahead of a tile, a little with each block. The rule's loop is the only
// one that reads gradients and parameters, and without this the bus would idle during the others.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* memory, int width, int64_t start)
      : base_(memory ? uintptr_t(memory) + (start + kAhead) * width : 0),
        width_(memory ? width : 0) {}

  QUANTOPT_INLINE void Fetch(int from, int to) const {
    for (int byte = from * width_; byte < to * width_; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(base_ + byte));
    }
  }

 private:
  static constexpr int kAhead = 512;  // Values. Farther measured slower.
  uintptr_t base_ = 0;
  int width_ = 0;
};

template <Kind kKind>
class CodedMoment {
 public:
  CodedMoment(const Job& job, int index)
      : job_(job),
        codes_(job.moments[index]),
        metas_(job.metas[index]),
        direct_(job.bits == 8 && job.segment % kLanes == 0 && job.block % kLanes == 0) {
    for (int i = 0; i < kDitherShifts + job.block; i += kLanes) {
      Store(dither_ + i, Dither<kKind>(i, job.count));
    }
  }

  void DecodeTile(const Tile& tile, float* values, Prefetcher ahead) {
    __builtin_memcpy(meta_, metas_.in + 4 * tile.first_block, 4 * tile.blocks);
    const int64_t at = job_.bits == 8 ? tile.start : tile.packed_start;
    const uint8_t* stored = reinterpret_cast<const uint8_t*>(codes_.in) + at;
    const uint8_t* codes = direct_ ? stored : bytes_;
    Prefetcher own(codes_.in, 1, at);
    if (job_.bits == 4) {
      Unpack(tile, stored);
    } else if (!direct_) {
      __builtin_memcpy(bytes_, stored, tile.size());
    }
    for (int b = 0; b < tile.blocks; ++b) {
      int i = tile.offsets[b], end = tile.offsets[b + 1];
      ahead.Fetch(i, end);
      own.Fetch(i, end);
      Grid grid = Grid::Unpack(Splat(meta_[b]));
      U32 base = U32(grid.knee) << 23, step = U32(grid.step);
#pragma GCC unroll 4
      for (; i < end; i += kLanes) Store(values + i, Decode<kKind>(codes + i, base, step));
    }
  }

  void EncodeTile(const Tile& tile, float* values, Prefetcher ahead) {
    alignas(64) int32_t bases[kTileBlocks];
    alignas(64) float per_steps[kTileBlocks];
    for (int b = 0; b < tile.blocks; b += kLanes) {
      Grid grid =
          ChooseGrid<kKind>(Gather(tile, b, values), job_.bits, Grid::Unpack(Load<U32>(meta_ + b)));
      Store(meta_ + b, grid.Pack());
      Store(bases + b, grid.knee << 23);
      Store(per_steps + b, 1.0f / ToFloat(grid.step));
    }
    __builtin_memcpy(metas_.out + 4 * tile.first_block, meta_, 4 * tile.blocks);

    const int64_t at = job_.bits == 8 ? tile.start : tile.packed_start;
    uint8_t* stored = reinterpret_cast<uint8_t*>(codes_.out) + at;
    uint8_t* codes = direct_ ? stored : bytes_;
    I32 top = Splat(TopCode(kKind, job_.bits));
    for (int b = 0; b < tile.blocks; ++b) {
      int start = tile.offsets[b], length = tile.length(b), i = 0;
      ahead.Fetch(start, start + length);
      const float* dither = dither_ + DitherShift(tile.first_block + b);
      I32 base = Splat(bases[b]);
      F32 per_step = Splat(per_steps[b]);
      auto code = [&](int at) {
        return ToCodes<kKind>(Load<F32>(values + start + at), base, per_step,
                              Load<F32>(dither + at), top);
      };
      for (; i + 3 * kLanes < length; i += 4 * kLanes) {
        StoreBytes<IsSigned(kKind)>(codes + start + i, code(i), code(i + kLanes),
                                    code(i + 2 * kLanes), code(i + 3 * kLanes));
      }
      for (; i < length; i += kLanes) StoreBytes<IsSigned(kKind)>(codes + start + i, code(i));
    }
    if (job_.bits == 4) {
      Pack(tile, stored);
    } else if (!direct_) {
      __builtin_memcpy(stored, bytes_, tile.size());
    }
  }

 private:
  using Stats = Statistics<kKind>;

  // A byte pairs a 4-bit code with the one half its block further on. Both directions run over
  // the end of each half, into room that is written afterwards.
  void Unpack(const Tile& tile, const uint8_t* stored) {
    __builtin_memcpy(packed_, stored, tile.packed_size);
    const uint8_t* from = packed_;
    auto widen = [](Bytes nibbles) { return IsSigned(kKind) ? (nibbles ^ 8) - 8 : nibbles; };
    for (int b = 0; b < tile.blocks; ++b) {
      const int half = (tile.length(b) + 1) / 2;
      uint8_t* to = bytes_ + tile.offsets[b];
      for (int i = 0; i < half; i += kBytes) Store(to + i, widen(Load<Bytes>(from + i) & 15));
      for (int i = 0; i < half; i += kBytes)
        Store(to + half + i, widen(Load<Bytes>(from + i) >> 4));
      from += half;
    }
  }

  void Pack(const Tile& tile, uint8_t* stored) {
    uint8_t* to = packed_;
    for (int b = 0; b < tile.blocks; ++b) {
      const int half = (tile.length(b) + 1) / 2;
      const uint8_t* from = bytes_ + tile.offsets[b];
      for (int i = 0; i < half; i += kBytes) {
        Store(to + i, (Load<Bytes>(from + i) & 15) | Load<Bytes>(from + half + i) << 4);
      }
      to += half;
      if (tile.length(b) % 2) to[-1] &= 15;
    }
    __builtin_memcpy(stored, packed_, tile.packed_size);
  }

  static QUANTOPT_INLINE Stats Measure(const float* values, int length) {
    Stats stats;
    int i = 0;
#pragma GCC unroll 4
    for (; i + kLanes <= length; i += kLanes) stats.Add(Load<F32>(values + i));
    if (i < length) stats.Add(F32(Load<I32>(values + i) & (LaneNumbers() < length - i)));
    return stats;
  }

  // Returns the statistics of up to kLanes blocks from `first` on, one in each lane.
  QUANTOPT_INLINE Stats Gather(const Tile& tile, int first, float* values) {
    I32 largest[kLanes], least[kLanes], exponents[kLanes], nonzero[kLanes];
    auto keep = [&](int lane, const Stats& s) {
      largest[lane] = I32(s.largest);
      if (Stats::kHasLeast) least[lane] = I32(s.least);
      if (Stats::kHasMean) exponents[lane] = s.exponents, nonzero[lane] = s.nonzero;
    };
    auto reduce_largest = [&] {
      return U32(ReduceEach(largest, [](I32 a, I32 b) { return I32(Max(U32(a), U32(b))); }));
    };
    for (int lane = 0, b = first; lane < kLanes; ++lane, ++b) {
      keep(lane, b < tile.blocks ? Measure(values + tile.offsets[b], tile.length(b)) : Stats());
    }
    Stats all;
    all.largest = reduce_largest();
    if (__builtin_expect(Any(all.largest >= uint32_t(kHugeBits)), 0)) {
      for (int lane = 0, b = first; lane < kLanes && b < tile.blocks; ++lane, ++b) {
        keep(lane, Repair(values + tile.offsets[b], tile.length(b)));
      }
      all.largest = reduce_largest();
    }
    if (Stats::kHasLeast) {
      all.least = U32(ReduceEach(least, [](I32 a, I32 b) { return I32(Min(U32(a), U32(b))); }));
    }
    if (Stats::kHasMean) {
      all.exponents = ReduceEach(exponents, [](I32 a, I32 b) { return a + b; });
      all.nonzero = ReduceEach(nonzero, [](I32 a, I32 b) { return a + b; });
    }
    return all;
  }

  // Turns NaN into zero and infinities into the largest finite magnitude. Returns the statistics
  // of the finite values.
  static __attribute__((noinline)) Stats Repair(float* values, int length) {
    Stats stats;
    for (int i = 0; i < length; i += kLanes) {
      I32 magnitude = MagnitudeBits(Load<F32>(values + i));
      stats.Add(F32(magnitude & (magnitude < kHugeBits) & (LaneNumbers() < length - i)));
    }
    uint32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = Max<uint32_t>(largest, stats.largest[lane]);
    for (int i = 0; i < length; ++i) {
      uint32_t bits = Load<uint32_t>(values + i), magnitude = bits & 0x7FFFFFFF;
      if (magnitude >= uint32_t(kHugeBits)) magnitude = magnitude > 0x7F800000 ? 0 : largest;
      Store(values + i, IsSigned(kKind) ? (bits & 0x80000000) | magnitude : magnitude);
    }
    return stats;
  }

  const Job& job_;
  const Array codes_, metas_;
  // Whether vectors of codes end with their blocks. If not, they pass through `bytes_`, since a
  // vector must not touch the next tile, which may be another thread's.
  const bool direct_;
  alignas(64) uint32_t meta_[kTileBlocks] = {};
  alignas(64) float dither_[kDitherShifts + kScratchValues];
  alignas(64) uint8_t bytes_[kScratchValues + kBytes];
  alignas(64) uint8_t packed_[kScratchValues / 2 + kBytes];
};

}  // namespace
}  // namespace quantopt
