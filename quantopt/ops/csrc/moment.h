// Moves one moment of a tile between its codes and float32.
#pragma once

#include "codecs.h"
#include "job.h"
#include "measures.h"
#include "nibbles.h"
#include "prefetch.h"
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
    CodedMoment& moment;
    const uint8_t* const codes;
    U32 base = {}, step = {};
    F32 scale = {};
    Stats stats = Stats();

    QUANTOPT_INLINE void Begin(int64_t block) {
      base = Splat(moment.bases_[block]), step = Splat(moment.steps_[block]);
      scale = Splat(moment.scales_[block]), stats = Stats();
    }

    QUANTOPT_INLINE void Fetch(int64_t i) const { Prefetch(uintptr_t(codes) + i + 2 * kAhead); }

    QUANTOPT_INLINE F32 Get(int64_t i, bool linear) const {
      if (linear && kSigned) return DecodeLinear(codes + i, scale);
      return Decode<kKind>(codes + i, base, step);
    }

    QUANTOPT_INLINE F32 GapAt(F32 x) const { return Gap(x, base, step); }

    // Takes new values, of which only the `fresh` lanes have not come before.
    QUANTOPT_INLINE void Put(int64_t i, F32 x, I32 fresh) {
      Store(moment.new_.values + i, x);
      stats.Add(x, fresh);
    }

    QUANTOPT_INLINE void End(int64_t block) const { moment.new_.Set(block, stats); }
  };

  CodedMoment(const Job& job, int index)
      : narrow_(job.narrow),
        bits_(job.bits),
        top_(TopCode(kKind, job.bits)),
        count_(job.count),
        codes_(job.moments[index]),
        metas_(job.metas[index]),
        nibbles_(job.segment % job.block == 0 ? job.block : 0) {
    for (int i = 0; i < kDitherShifts + job.block + 4 * kLanes; i += kLanes) {
      Store(dither_ + i, Dither<kKind>(index, i, job.count));
    }
  }

  QUANTOPT_INLINE void Open(const Tile& tile) {
    const char* words = metas_.in + 4 * tile.first_block;
    CopyWords(meta_, words, tile.blocks);
    Prefetch(uintptr_t(words) + 8 * kTileBlocks),
        Prefetch(uintptr_t(words) + 8 * kTileBlocks + kLine);
    curved_ = 0;
    for (int b = 0; b < tile.blocks; b += kLanes) {
      const Grid grid = Grid::Unpack(Load<U32>(meta_ + b));
      Store(scales_ + b, SetGrids(b, grid));
    }
    old_codes_ = reinterpret_cast<const uint8_t*>(codes_.in) + Start(tile);
    if (bits_ == 8) return;
    for (int i = 0; i < tile.packed_size; i += kLine)
      Prefetch(uintptr_t(old_codes_) + tile.packed_size + i);
    nibbles_.Unpack(tile, old_codes_);
    old_codes_ = nibbles_.bytes();
  }

  // Whether all of the tile's signed codes may be taken as linear.
  QUANTOPT_INLINE bool AllLinear(const Tile& tile) const {
    return !kSigned || !(curved_ & tile.bits());
  }

  QUANTOPT_INLINE Cursor MakeCursor() { return {*this, old_codes_}; }

  // A stub is a block that is shorter than a vector.
  QUANTOPT_INLINE Cursor StubCursor(int block) {
    Cursor cursor = MakeCursor();
    cursor.Begin(block);
    return cursor;
  }

  F32 GetStub(const Tile& tile, int block) const {
    uint8_t codes[kLanes] = {};
    __builtin_memcpy(codes, old_codes_ + tile.offsets[block], tile.length(block));
    return Decode<kKind>(codes, Splat(bases_[block]), Splat(steps_[block]));
  }

  void PutStub(const Tile& tile, int block, F32 values) {
    __builtin_memcpy(new_.values + tile.offsets[block], &values, 4 * tile.length(block));
    const I32 valid = LaneNumbers() < tile.length(block);
    Stats stats;
    stats.Add(valid ? values : Splat(values[0]), valid);
    new_.Set(block, stats);
  }

  QUANTOPT_INLINE void ChooseGrids(const Tile& tile) {
    curved_ = 0, unusual_ = 0;
    for (int b = 0; b < tile.blocks; b += kLanes) {
      I32 slow, unusual;
      const Stats stats = new_.Collect(tile, b, bits_, unusual);
      auto squares = [&](I32 means, I32 wanted) { return new_.Squares(tile, b, means, wanted); };
      const U32 old = Load<U32>(meta_ + b);
      const Grid grid = ChooseGrid<kKind>(stats, bits_, narrow_, Grid::Unpack(old), slow, squares);
      const F32 unit = SetGrids(b, grid);
      const U32 numbers = U32(LaneNumbers()) + uint32_t(tile.first_block + b);
      Store(shifts_ + b, DitherShifts(numbers, count_, slow));
      Store(scales_ + b, 1.0f / (unit > 0 ? unit : ToFloat(grid.step)));
      Store(meta_ + b, grid.Pack());
      unusual_ |= LaneBits(unusual) << b;
    }
    CopyWords(metas_.out + 4 * tile.first_block, meta_, tile.blocks);
  }

  QUANTOPT_INLINE void Encode(const Tile& tile, Prefetcher& ahead) {
    if (bits_ == 8) return EncodeBlocks<8>(tile, Stored(tile), ahead);
    EncodeBlocks<4>(tile, nibbles_.bytes(), ahead);
    nibbles_.Pack(tile, Stored(tile));
  }

 private:
  int64_t Start(const Tile& tile) const { return bits_ == 8 ? tile.start : tile.packed_start; }
  uint8_t* Stored(const Tile& tile) const {
    return reinterpret_cast<uint8_t*>(codes_.out) + Start(tile);
  }

  // Takes the grids of the blocks from `first` on, and returns their units.
  QUANTOPT_INLINE F32 SetGrids(int first, Grid grid) {
    Store(bases_ + first, grid.Base());
    Store(steps_ + first, grid.step);
    const F32 unit = kSigned ? grid.Unit(top_) : F32{};
    curved_ |= LaneBits(unit == 0) << first;
    return unit;
  }

  template <int kBits>
  __attribute__((noinline)) void EncodeBlocks(const Tile& tile, uint8_t* codes,
                                              Prefetcher& shared) {
    Prefetcher ahead = shared;
    // The simple case is a linear grid for a signed kind, and no zeros for an unsigned one.
    auto encode = [&](uint32_t blocks, auto simple) QUANTOPT_INLINE_LAMBDA {
      constexpr int kTop = TopCode(kKind, kBits), kLeast = kSigned ? -kTop : int(simple);
      for (; blocks; blocks &= blocks - 1) {
        const int64_t b = __builtin_ctz(blocks), start = tile.offsets[b], end = tile.offsets[b + 1];
        const float* dither = dither_ + shifts_[b] - start;
        const U32 base = Splat(bases_[b]), step = Splat(steps_[b]);
        const F32 scale = Splat(scales_[b]);
        ahead.EncodeBlock();
        WriteBlock<kLeast, kTop>(codes, start, end, [&](int64_t i) QUANTOPT_INLINE_LAMBDA {
          const F32 x = Load<F32>(new_.values + i), offset = Load<F32>(dither + i);
          if (kSigned && simple) return ToLinearCodes(x, scale, offset);
          const I32 code = kKind != Kind::kMaximum && kBits == 4
                               ? ToCoarseCodes<kKind>(x, base, step, scale, offset)
                               : ToCodes<kKind>(x, base, scale, offset);
          return kSigned || simple ? code : Max(code, Min(I32(x), Splat(1)));
        });
      }
    };
    const uint32_t hard = kSigned ? curved_ : unusual_;
    encode(tile.bits() & ~hard, std::true_type());
    encode(tile.bits() & hard, std::false_type());
    shared = ahead;
  }

  // Writes the codes from `start` to `end`, which `at(i)` gives a vector at a time. The last
  // vectors end with the block, since what follows it may be another thread's.
  template <int kLeast, int kTop, class At>
  static QUANTOPT_INLINE void WriteBlock(uint8_t* codes, int64_t start, int64_t end, At at) {
    constexpr int kTwo = 2 * kLanes;
    auto two = [&](uint8_t* to, int64_t i) QUANTOPT_INLINE_LAMBDA {
      StoreCodes<kSigned>(to, {at(i), at(i + kLanes)}, kLeast, kTop);
    };
    int64_t i = start;
    for (; i + 2 * kTwo <= end; i += 2 * kTwo) {
      const I32 four[] = {at(i), at(i + kLanes), at(i + kTwo), at(i + kTwo + kLanes)};
      StoreCodes<kSigned>(codes + i, four, kLeast, kTop);
    }
    if (i == end) return;
    if (__builtin_expect(end - start >= kTwo, 1)) {
      if (end - i > kTwo) two(codes + i, i);
      two(codes + end - kTwo, end - kTwo);
    } else {
      uint8_t few[kTwo];
      two(few, start);
      __builtin_memcpy(codes + start, few, end - start);
    }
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

  const bool narrow_;
  const int bits_, top_;
  const uint32_t count_;
  const Array codes_, metas_;
  const uint8_t* old_codes_ = nullptr;
  // A bit for each block whose grid is not linear, and for each with zeros or bad values.
  uint32_t curved_ = 0, unusual_ = 0;
  // One entry for each block of the tile. A scale is the codes for each unit of value or of height,
  // except that a signed moment's cursor finds the value of one code there.
  alignas(64) uint32_t meta_[kTileBlocks] = {}, bases_[kTileBlocks], steps_[kTileBlocks];
  alignas(64) float scales_[kTileBlocks];
  alignas(64) int32_t shifts_[kTileBlocks];
  Measures<kKind> new_;
  alignas(64) float dither_[kDitherShifts + kScratchValues + kLanes];
  Nibbles<kSigned> nibbles_;
};

}  // namespace
}  // namespace quantopt
