// Moves one moment of a tile between its codes and float32.
#pragma once

#include "codecs.h"
#include "job.h"
#include "nibbles.h"
#include "tiles.h"

namespace quantopt {
namespace {

// Takes a tile in stages: Open it, pass each block through a Cursor, ChooseGrids, and Encode.
template <Kind kKind>
class CodedMoment {
  static constexpr bool kSigned = IsSigned(kKind);
  using Stats = Statistics<kKind>;

 public:
  // Decodes a block's vectors and takes their new values. It lives in registers.
  struct Cursor {
    const uint8_t* codes;
    float* values;
    U32 base, step;
    F32 unit;
    Stats stats;

    QUANTOPT_INLINE F32 Get(int64_t i, bool linear) const {
      if (linear && kSigned) return DecodeLinear(codes + i, unit);
      return Decode<kKind>(codes + i, base, step);
    }

    QUANTOPT_INLINE F32 GapAt(F32 x) const { return Gap(x, base, step); }

    QUANTOPT_INLINE void Put(int64_t i, F32 x) {
      Store(values + i, x);
      stats.Add(x);
    }
  };

  CodedMoment(const Job& job, int index)
      : narrow_(job.narrow),
        bits_(job.bits),
        top_(TopCode(kKind, job.bits)),
        count_(job.count),
        length_(job.segment % job.block == 0 ? job.block : 0),
        codes_(job.moments[index]),
        metas_(job.metas[index]),
        nibbles_(length_) {
    for (int i = 0; i < kDitherShifts + job.block + 4 * kLanes; i += kLanes) {
      Store(dither_ + i, Dither<kKind>(index, i, job.count));
    }
  }

  QUANTOPT_INLINE void Open(const Tile& tile) {
    CopyWords(meta_, metas_.in + 4 * tile.first_block, tile.blocks);
    for (int b = 0; b < tile.blocks; b += kLanes) {
      Grid grid = Grid::Unpack(Load<U32>(meta_ + b));
      Store(bases_ + b, grid.Base());
      Store(steps_ + b, grid.step);
      if (kSigned) Store(units_ + b, grid.Unit(top_));
    }
    old_codes_ = reinterpret_cast<const uint8_t*>(codes_.in) + Start(tile);
    if (bits_ == 4) {
      nibbles_.Unpack(tile, old_codes_);
      old_codes_ = nibbles_.bytes();
    }
  }

  // Whether a block's signed codes may be taken as linear.
  QUANTOPT_INLINE bool IsLinear(int block) const {
    return !kSigned || Load<int32_t>(units_ + block);
  }

  QUANTOPT_INLINE Cursor Begin(int block) {
    return {old_codes_,           values_, Splat(bases_[block]), Splat(steps_[block]),
            Splat(units_[block]), {}};
  }

  QUANTOPT_INLINE void End(int block, const Stats& s) {
    largest_[block] = I32(s.largest);
    if (Stats::kHasMean) least_[block] = I32(s.least), exponents_[block] = s.exponents;
  }

  // Decodes `count` values that end a block and fill no vector.
  F32 DecodeTail(int block, int start, int count) const {
    uint8_t codes[kLanes] = {};
    __builtin_memcpy(codes, old_codes_ + start, count);
    return Decode<kKind>(codes, Splat(bases_[block]), Splat(steps_[block]));
  }

  // Puts those values where they are to be stepped, and returns that place.
  float* BeginTail(int start, int count, F32 values) {
    __builtin_memcpy(values_ + start, &values, 4 * count);
    return values_ + start;
  }

  void EndTail(int block, int start, int count) {
    Stats stats = {U32(largest_[block]), U32(least_[block]), exponents_[block]};
    const I32 bits = Load<I32>(values_ + start), valid = LaneNumbers() < count;
    const U32 least = stats.least;
    stats.Add(F32(bits & valid));
    stats.least = valid ? stats.least : least;
    End(block, stats);
  }

  QUANTOPT_INLINE void ChooseGrids(const Tile& tile) {
    for (int b = 0; b < tile.blocks; b += kLanes) {
      Stats stats = Gather(tile, b);
      I32 slow;
      auto squares = [&](I32 means, I32 wanted) { return Squares(tile, b, means, wanted); };
      const Grid previous = Grid::Unpack(Load<U32>(meta_ + b));
      Grid grid = ChooseGrid<kKind>(stats, bits_, narrow_, previous, slow, squares);
      const U32 numbers = U32(LaneNumbers()) + uint32_t(tile.first_block + b);
      Store(shifts_ + b, DitherShifts(numbers, count_, slow));
      F32 unit = kSigned ? grid.Unit(top_) : F32{};
      Store(meta_ + b, grid.Pack());
      Store(bases_ + b, grid.Base());
      Store(scales_ + b, 1.0f / (unit > 0 ? unit : ToFloat(grid.step)));
      if (kSigned) Store(units_ + b, unit);
      Store(steps_ + b, grid.step);
      if (!kSigned) Store(counts_ + b, stats.nonzero);
    }
    CopyWords(metas_.out + 4 * tile.first_block, meta_, tile.blocks);
  }

  // Fetches from `ahead` once for each run of values, and returns where it has got to.
  Prefetcher Encode(const Tile& tile, Prefetcher ahead) {
    uint8_t* stored = reinterpret_cast<uint8_t*>(codes_.out) + Start(tile);
    if (bits_ == 4) {
      ahead = length_ == 64 ? EncodeBlocks<4, 64>(tile, nibbles_.bytes(), ahead)
                            : EncodeBlocks<4, 0>(tile, nibbles_.bytes(), ahead);
      nibbles_.Pack(tile, stored);
      return ahead;
    }
    if (length_ == 128) return EncodeBlocks<8, 128>(tile, stored, ahead);
    if (length_ == 64) return EncodeBlocks<8, 64>(tile, stored, ahead);
    return EncodeBlocks<8, 0>(tile, stored, ahead);
  }

 private:
  int64_t Start(const Tile& tile) const { return bits_ == 8 ? tile.start : tile.packed_start; }

  // `kLength` is that of every block, or zero. Knowing it removes the inner loop.
  template <int kBits, int kLength>
  __attribute__((noinline)) Prefetcher EncodeBlocks(const Tile& tile, uint8_t* codes,
                                                    Prefetcher ahead) {
    constexpr int kFour = 4 * kLanes;
    using Codes = Narrowed<kSigned>;
    using Code = std::conditional_t<kSigned, int8_t, uint8_t>;
    const Codes top = Codes{} + Code(TopCode(kKind, kBits)), bottom = kSigned ? -top : Codes{} + 1;
    Prefetcher own(codes_.in, 1, Start(tile), 2 * kRun * kBits / 8);
    for (int64_t b = 0, blocks = tile.blocks; b < blocks; ++b) {
      const int64_t start = kLength ? b * kLength : tile.offsets[b];
      const int length = kLength ? kLength : tile.length(b);
      const float* dither = dither_ + shifts_[b];
      const U32 base = Splat(bases_[b]);
      const F32 scale = Splat(scales_[b]);
      for (int i = 0; i < length; i += 2 * kRun) ahead.Fetch(), ahead.Fetch(), own.Fetch();
      auto write = [&](Codes least, auto to_codes) QUANTOPT_INLINE_LAMBDA {
        auto four = [&](int64_t i) QUANTOPT_INLINE_LAMBDA {
          auto one = [&](int64_t at) {
            return to_codes(Load<F32>(values_ + start + at), Load<F32>(dither + at));
          };
          Codes all =
              Narrow<kSigned>(one(i), one(i + kLanes), one(i + 2 * kLanes), one(i + 3 * kLanes));
          return Max(kBits == 8 ? all : Min(all, top), least);  // Narrow saturates at 8 bits.
        };
        int64_t i = 0;
#pragma GCC unroll 4
        for (; i + kFour <= length; i += kFour) Store(codes + start + i, four(i));
        // Whatever follows the tile may be another thread's.
        if (i < length) StoreFirst(codes + start + i, four(i), length - i);
      };
      if (kSigned && IsLinear(b)) {
        write(bottom, [&](F32 x, F32 offset) { return ToLinearCodes(x, scale, offset); });
      } else if (kKind != Kind::kMaximum && kBits == 4) {
        write(kSigned ? bottom : Codes{}, [&, step = Splat(steps_[b])](F32 x, F32 offset) {
          I32 code = ToCoarseCodes<kKind>(x, base, step, scale, offset);
          return kSigned ? code : Max(code, Min(I32(x), Splat(1)));
        });
      } else if (kSigned || counts_[b] == length) {
        write(bottom, [&](F32 x, F32 offset) { return ToCodes<kKind>(x, base, scale, offset); });
      } else {
        write(Codes{}, [&](F32 x, F32 offset) {
          return Max(ToCodes<kKind>(x, base, scale, offset), Min(I32(x), Splat(1)));
        });
      }
    }
    return ahead;
  }

  // Compilers make a slow string instruction of a short copy whose length they do not know.
  static QUANTOPT_INLINE void CopyWords(void* to, const void* from, int count) {
    int i = 0;
    auto copy = [&](auto unit) {
      for (; i + int(sizeof unit) <= 4 * count; i += sizeof unit) {
        Store(static_cast<char*>(to) + i, Load<decltype(unit)>(static_cast<const char*>(from) + i));
        asm("" : "+r"(i));
      }
    };
    copy(U32{});
    copy(uint32_t{});
  }

  static QUANTOPT_INLINE void StoreFirst(uint8_t* to, Narrowed<kSigned> codes, int count) {
    __builtin_memcpy(to, &codes, count);
  }

  // Returns the statistics of up to kLanes blocks from `first` on, one in each lane.
  QUANTOPT_INLINE Stats Gather(const Tile& tile, int first) {
    for (int b = tile.blocks; b < first + kLanes; ++b) End(b, Stats());
    Stats all = Reduce(first);
    all.nonzero = Load<I32>(tile.offsets + first + 1) - Load<I32>(tile.offsets + first);
    const I32 bad = all.largest >= uint32_t(kHugeBits);
    const I32 has_zeros = (all.least == 0) & (all.largest > 0);
    if (__builtin_expect(Any(bad | has_zeros), 0)) {
      I32 nonzero = all.nonzero;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!bad[lane] && !has_zeros[lane]) continue;
        const int b = first + lane;
        const Stats stats = Measure(values_ + tile.offsets[b], tile.length(b), bad[lane]);
        End(b, stats);
        nonzero[lane] = 0;
        for (int i = 0; i < kLanes; ++i) nonzero[lane] += stats.nonzero[i];
      }
      all = Reduce(first);
      all.nonzero = nonzero;
    }
    all.nonzero &= all.largest > 0;
    return all;
  }

  QUANTOPT_INLINE Stats Reduce(int first) const {
    Stats all;
    all.largest =
        U32(ReduceEach(largest_ + first, [](I32 a, I32 b) { return I32(Max(U32(a), U32(b))); }));
    if (!Stats::kHasMean) return all;
    all.least =
        U32(ReduceEach(least_ + first, [](I32 a, I32 b) { return I32(Min(U32(a), U32(b))); }));
    all.exponents = ReduceEach(exponents_ + first, [](I32 a, I32 b) { return a + b; });
    return all;
  }

  // For the `wanted` blocks from `first` on, sums the squares of their exponents less `means`.
  __attribute__((noinline)) I32 Squares(const Tile& tile, int first, I32 means, I32 wanted) const {
    I32 sums[kLanes] = {};
    for (int lane = 0; lane < kLanes && first + lane < tile.blocks; ++lane) {
      const int start = tile.offsets[first + lane], length = tile.length(first + lane);
      for (int i = 0; wanted[lane] && i < length; i += kLanes) {
        const I32 magnitude = MagnitudeBits(Load<F32>(values_ + start + i));
        const I32 off = (magnitude >> 23) - means[lane];
        sums[lane] += (off * off) & (magnitude > 0) & (LaneNumbers() < length - i);
      }
    }
    return ReduceEach(sums, [](I32 a, I32 b) { return a + b; });
  }

  // Returns the statistics of a block's finite values other than zero. With `repair`, it also
  // turns NaN into zero and infinities into the largest finite magnitude.
  static __attribute__((noinline)) Stats Measure(float* values, int length, bool repair) {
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

  const bool narrow_;
  const int bits_, top_;
  const uint32_t count_;
  const int length_;  // Of every block, or zero if some are short.
  const Array codes_, metas_;
  const uint8_t* old_codes_ = nullptr;
  // One entry for each block of the tile.
  alignas(64) uint32_t meta_[kTileBlocks] = {}, bases_[kTileBlocks], steps_[kTileBlocks];
  alignas(64) float units_[kTileBlocks] = {}, scales_[kTileBlocks];
  alignas(64) int32_t counts_[kTileBlocks], shifts_[kTileBlocks];
  I32 largest_[kTileBlocks], least_[kTileBlocks] = {}, exponents_[kTileBlocks] = {};
  alignas(64) float values_[kScratchValues];
  alignas(64) float dither_[kDitherShifts + kScratchValues + kLanes];
  Nibbles<kSigned> nibbles_;
};

}  // namespace
}  // namespace quantopt
