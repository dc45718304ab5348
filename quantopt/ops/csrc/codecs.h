// The blockwise codec: the same maths as codec/grids.py, which gives the reasons for its choices.
// Grids are chosen for kLanes blocks at once, one in each lane.
#pragma once

#include "simd.h"

namespace quantopt {
namespace {

constexpr int32_t kHugeBits = 253 << 23;
constexpr int32_t kMaxKnee = 250;
constexpr uint32_t kGolden = 0x9E3779B9;
constexpr uint32_t kWeyl = 0xC13FA9A9;
constexpr uint32_t kUnsignedStride = 0x6A09E667, kLaterStride = 0x4D82B446;
constexpr int32_t kOctave = 1 << 23;
constexpr float kStill = 0x1p13f;
constexpr int kDitherShifts = 256;

enum class Kind { kValue, kSign, kRatio, kSquare, kMaximum };

constexpr bool IsSigned(Kind kind) { return kind != Kind::kSquare && kind != Kind::kMaximum; }
constexpr int32_t TopCode(Kind kind, int bits) { return (1 << (bits - IsSigned(kind))) - 1; }

// An unsigned grid gives up the values that lie further below the mean.
constexpr int32_t MostOctaves(int bits) { return bits == 8 ? 16 : 4; }

struct Grid {
  I32 knee, step;

  static QUANTOPT_INLINE Grid Unpack(U32 meta) {
    return {I32(meta >> 24), I32((meta & 0xFFFFFF) << 4)};
  }
  QUANTOPT_INLINE U32 Pack() const { return U32(knee) << 24 | U32(step) >> 4; }
  QUANTOPT_INLINE U32 Base() const { return U32(knee) << 23; }

  // Where every code lies below the knee, a value is exactly its code times this. Elsewhere zero.
  QUANTOPT_INLINE F32 Unit(int32_t top) const {
    I32 linear = (step <= (1 << 23) / top) & (knee >= 32) & (knee <= kMaxKnee);
    return ToFloat(step) * F32(linear & I32(U32(knee - 23) << 23));
  }
};

// Unsigned arithmetic, since corrupt metadata may overflow.
template <Kind kKind>
QUANTOPT_INLINE F32 Decode(const uint8_t* codes, U32 base, U32 step) {
  if constexpr (IsSigned(kKind)) {
    I32 code = LoadI8(codes);
    F32 magnitude = F32(base + U32(Abs(code)) * step) - F32(base);
    return F32(U32(magnitude) ^ (U32(code) & 0x80000000));
  } else {
    return F32(base + U32(LoadU8(codes)) * step) - F32(base);
  }
}

// The distance between codes at a decoded value.
QUANTOPT_INLINE F32 Gap(F32 x, U32 base, U32 step) {
  return F32(U32(F32(MagnitudeBits(x)) + F32(base)) & 0x7F800000) * (ToFloat(I32(step)) * 0x1p-23f);
}

QUANTOPT_INLINE F32 DecodeLinear(const uint8_t* codes, F32 unit) {
  return ToFloat(LoadI8(codes)) * unit;
}

// Where each block's offsets start in the table that Dither fills.
QUANTOPT_INLINE U32 DitherShifts(U32 blocks, uint32_t count, I32 slow) {
  U32 mixed = (blocks * kGolden + count) * kWeyl;
  return slow ? (mixed ^ mixed >> 15) * kGolden >> 24 : (blocks * kGolden >> 28) * 16;
}

template <Kind kKind>
QUANTOPT_INLINE F32 Dither(int moment, int index, uint32_t count) {
  if (kKind == Kind::kMaximum) return F32{};
  const uint32_t stride = !IsSigned(kKind) ? kUnsignedStride : moment ? kLaterStride : kGolden;
  return ToFloat(I32(U32(LaneNumbers() + index) * kWeyl + count * stride)) * 0x1p-32f;
}

// Unsigned arithmetic, since lanes past the end of a block hold anything.
QUANTOPT_INLINE I32 Height(I32 magnitude, U32 base) {
  return I32(U32(F32(magnitude) + F32(base)) - base);
}

// `x` is finite, and not negative unless the kind is signed. The caller clips the codes.
template <Kind kKind>
QUANTOPT_INLINE I32 ToCodes(F32 x, U32 base, F32 per_step, F32 offset) {
  I32 height = IsSigned(kKind) ? WithSign(Height(MagnitudeBits(x), base), x) : Height(I32(x), base);
  return Round(Fma(ToFloat(height), per_step, offset));
}

// ToCodes at 4 bits, where the way from one code to the next is measured by value. By that measure
// a value is never further on than by its logarithm. So this takes the code that ToCodes gives, and
// steps one down if the value falls short of the threshold below that code. That needs no division.
template <Kind kKind>
QUANTOPT_INLINE I32 ToCoarseCodes(F32 x, U32 base, U32 step, F32 per_step, F32 offset) {
  const F32 size = IsSigned(kKind) ? F32(MagnitudeBits(x)) : x;
  if (IsSigned(kKind)) offset = F32(U32(offset) ^ (U32(x) & 0x80000000));
  const I32 code = ToCodes<Kind::kSquare>(size, base, per_step, offset);
  const U32 above = base + U32(code) * step;
  const F32 below = F32(above - step);
  const F32 share = 0.5f - (IsSigned(kKind) ? offset : Max(offset, F32{}));
  const I32 is_short = size + F32(base) < Fma(share, F32(above) - below, below);
  I32 usable = I32(base) >= 32 << 23;
  if (!IsSigned(kKind)) usable &= I32(step) < kOctave;
  const I32 magnitude = code + (is_short & usable);
  return IsSigned(kKind) ? WithSign(magnitude, x) : magnitude;
}

QUANTOPT_INLINE I32 ToLinearCodes(F32 x, F32 per_unit, F32 offset) {
  return Round(Fma(x, per_unit, offset));
}

// What a grid is chosen from. Each field is accumulated lane by lane, then reduced. A ratio's grid
// needs only the largest magnitude. An unsigned kind needs its mean only where its values span
// more than MostOctaves, and elsewhere leaves their sum at zero.
template <Kind kKind>
struct Statistics {
  static constexpr bool kHasLeast = kKind != Kind::kRatio, kHasMean = kHasLeast && IsSigned(kKind);

  U32 largest = {};        // A set sign bit in an unsigned kind shows here as a huge value.
  U32 least = Splat(~0u);  // Zero shows that Add has met one, and that the block needs AddAny.
  I32 exponents = {};      // Their sum.
  I32 nonzero = {};        // Only AddAny counts.

  // Takes finite values that are not zero, in half the time of AddAny. The lanes that are not
  // `fresh` repeat values of the same block.
  QUANTOPT_INLINE void Add(F32 x, I32 fresh) {
    U32 magnitude = IsSigned(kKind) ? U32(MagnitudeBits(x)) : U32(x);
    largest = Max(largest, magnitude);
    if (kHasLeast) least = Min(least, magnitude);
    if (kHasMean) exponents += I32(magnitude >> 23) & fresh;
  }

  // Leaves out zeros, and the lanes that are not `valid`.
  QUANTOPT_INLINE void AddAny(I32 magnitude, I32 valid) {
    valid &= magnitude > 0;
    largest = Max(largest, U32(magnitude & valid));
    least = Min(least, U32(magnitude | ~valid));
    exponents += (magnitude & valid) >> 23;
    nonzero -= valid;
  }
};

template <Kind kKind>
QUANTOPT_INLINE I32 ChooseKnee(int bits, I32 low, I32 mean, I32 high) {
  I32 linear = high + 2;
  if (kKind == Kind::kValue) {
    return high - mean <= (bits == 8 ? 3 : 4) ? linear : Min((mean + high + 1) >> 1, mean + 3);
  }
  if (kKind == Kind::kSign && bits == 8) return high - mean <= 5 ? mean - 2 : mean - 4;
  if (kKind == Kind::kSign) return high - mean <= 4 ? linear : high - 4;
  if (kKind == Kind::kRatio) return high <= 129 ? linear : Splat(bits == 8 ? 126 : 128);
  I32 quiet = Max(low, mean - MostOctaves(bits));
  return bits == 8 ? quiet + 1 : quiet - Max(((high - quiet) * 3 >> 5) - 2, I32{});
}

QUANTOPT_INLINE I32 Clip(I32 x, int32_t low, int32_t high) {
  return Min(Max(x, Splat(low)), Splat(high));
}

// Sets `slow` for the signed blocks that have hardly moved. `squares(mean, wanted)` sums the
// squared distances of each wanted block's exponents from their mean. Few blocks need that pass.
template <Kind kKind, class Squares>
QUANTOPT_INLINE Grid ChooseGrid(const Statistics<kKind>& s, int bits, bool narrow, Grid previous,
                                I32& slow, Squares squares) {
  auto average = [&](I32 sum) QUANTOPT_INLINE_LAMBDA {
    return Truncate((ToFloat(sum) + 0.5f) / ToFloat(Max(s.nonzero, Splat(1))));
  };
  I32 mean = average(s.exponents), low = I32(s.least >> 23), high = I32(s.largest >> 23);
  I32 knee = ChooseKnee<kKind>(bits, low, mean, high);
  const I32 stays = (previous.step > 0) & (previous.knee < mean);
  if ((kKind == Kind::kValue || kKind == Kind::kSign) && bits == 8 && narrow) {
    I32 variance = average(squares(mean, s.nonzero > 0));
    I32 wide = (variance >= 7) | (stays & (variance >= 5));
    knee = wide ? Min(Max(low + 3, mean - 12), mean - 2) : knee;
  } else if (kKind == Kind::kValue && bits == 8) {
    const I32 starts = high - mean >= 7;
    if (__builtin_expect(LaneBits(starts | stays), 0)) {
      I32 variance = average(squares(mean, starts | stays));
      I32 wide = (starts & (variance >= 11)) | (stays & (variance >= 8));
      knee = wide ? mean - 2 - Min(variance >> 3, Splat(6)) : knee;
    }
  }
  knee = Clip(Min(knee, high + 2), 1, kMaxKnee);

  I32 peak = Max(I32(s.largest), Splat(kOctave)) | 0xFFF;
  const float top = TopCode(kKind, bits), per_code = 1.0f / top;
  F32 step = ToFloat(Height(peak, U32(knee) << 23)) * per_code;
  if (!IsSigned(kKind)) {
    int32_t low_bits = bits == 8 ? 0xFFFFF : 0x7FFFF;
    step = step < float(kOctave) ? F32((I32(step) + low_bits) & ~low_bits) : step;
  }

  I32 old_knee = Clip(previous.knee, 1, kMaxKnee);
  F32 old_step = ToFloat(previous.step);
  F32 spare = old_step * top - ToFloat(Height(I32(s.largest), U32(old_knee) << 23));
  auto near = [](F32 gap) { return F32(MagnitudeBits(gap)) < kStill; };
  I32 snug = IsSigned(kKind) ? near(spare) | near(spare - old_step) : old_step <= step * 1.25f;
  slow = IsSigned(kKind) ? snug | near(spare - 2.0f * old_step) : I32{};
  const float slack = kKind == Kind::kMaximum ? -16.0f : 0.0f;
  I32 keep = snug & (spare >= slack) & (old_step > 0.0f) & (Abs(old_knee - knee) <= 1);
  if (IsSigned(kKind) && bits == 8) step = slow ? step * float(127.0 / 126) : step;
  knee = keep ? old_knee : knee;
  step = keep ? old_step : step;

  F32 room = ToFloat(0x7F000000 - (knee << 23)) * per_code;
  I32 whole = (Truncate(Min(step, room)) + 15) & ~15;
  return {knee, Clip((whole & 0x7F0) == 0 ? whole + 16 : whole, 16, 0xFFFFFF << 4)};
}

}  // namespace
}  // namespace quantopt
