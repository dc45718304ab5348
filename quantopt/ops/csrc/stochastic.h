// Rounds float32 to a 16-bit type without bias, as stochastic.py does.
#pragma once

#include "codecs.h"
#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

template <Type kType>
constexpr int kDropped = kType == Type::kFloat16 ? 13 : 16;

// The part of the random bits that all values of one step share.
inline uint32_t Phase(const Job& job) {
  const uint32_t step = (job.count + 1) * job.stride;
  return (step ^ step >> 15) * kGolden + job.seed * kWeyl;
}

// Random numbers of `bits` bits, for the `vector`-th vector from the place `start` in a leaf.
// `salt` holds the gradients of those values, or else their exact updates.
QUANTOPT_INLINE U32 RandomBits(int bits, int64_t start, uint32_t phase, F32 salt, int vector = 0) {
  U32 mixed = U32(LaneNumbers() + vector * kLanes) * kWeyl + (uint32_t(start) * kWeyl + phase);
  return (mixed ^ mixed >> 15 ^ U32(salt) >> 16) * kGolden >> (32 - bits);
}

// What the random bits of a tile's `count` values are hashed from.
struct Key {
  int64_t start;
  uint32_t phase;
  const float* salts;
  float scale;  // Of the salts.
  int count;

  QUANTOPT_INLINE U32 Bits(int bits, int i) const {
    const F32 salt = i < count ? LoadFirst(salts + i, count - i) : F32{};
    return RandomBits(bits, start + i, phase, scale * salt);
  }
};

// A float whose high half is `x` rounded to bfloat16 by 16 random bits. An infinity's low half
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
void RoundStochastically(float* values, const Key key) {
  constexpr int kBits = kDropped<kType>;
  for (int i = 0; i < key.count; i += kLanes) {
    F32 x = Load<F32>(values + i), size = F32(MagnitudeBits(x)), lift = Lift<kType>(size);
    U32 bits = U32(size + lift) + key.Bits(kBits, i);
    Store(values + i, Resized(x, F32(bits >> kBits << kBits) - lift));
  }
}

}  // namespace
}  // namespace quantopt
