// Rounds float32 to a 16-bit type without bias, as stochastic.py does.
#pragma once

#include "codecs.h"
#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

template <Type kType>
constexpr int kDropped = kType == Type::kFloat16 ? 13 : 16;

// Draws of `bits` bits. `start` is the first value's place in its leaf plus its seed, and `phase`
// is the step count times a stride. The draws are for the `vector`-th vector from there.
QUANTOPT_INLINE U32 Noise(int bits, int64_t start, uint32_t phase, int vector = 0) {
  U32 mixed = U32(LaneNumbers() + vector * kLanes) * kWeyl + uint32_t(start) * kWeyl;
  return ((mixed ^ mixed >> 15) * kGolden + phase) >> (32 - bits);
}

// A float whose high half is `x` rounded to bfloat16 by a draw of 16 bits. An infinity's low half
// is zero, so it stays. A NaN's may not be.
QUANTOPT_INLINE U32 WithNoise(F32 x, U32 noise) { return U32(x) + (noise & U32(x == x)); }

template <Type kType>
QUANTOPT_INLINE F32 Lift(F32 size) {
  return kType == Type::kFloat16 ? (size < 0x1p-14f ? Splat(0x1p-14f) : F32{}) : F32{};
}

// `size` with the sign of `x`, or `x` itself if that is not finite.
QUANTOPT_INLINE F32 Resized(F32 x, F32 size) {
  return MagnitudeBits(x) < 0x7F800000 ? F32(U32(size) ^ (U32(x) & 0x80000000)) : x;
}

// Leaves in `values`, floats that the type holds exactly.
template <Type kType>
void RoundStochastically(float* values, int64_t start, int count, uint32_t phase) {
  constexpr int kBits = kDropped<kType>;
  for (int i = 0; i < count; i += kLanes) {
    F32 x = Load<F32>(values + i), size = F32(MagnitudeBits(x)), lift = Lift<kType>(size);
    U32 bits = U32(size + lift) + Noise(kBits, start + i, phase);
    Store(values + i, Resized(x, F32(bits >> kBits << kBits) - lift));
  }
}

}  // namespace
}  // namespace quantopt
