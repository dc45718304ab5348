// Rounds float32 to a 16-bit type without bias, as stochastic.py does.
#pragma once

#include "codecs.h"
#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

constexpr uint32_t kParameterSalt = 0xBB67AE85, kUpdateSalt = 0x3C6EF373;

// Leaves in `values`, floats that the type holds exactly. `start` is their place in their leaf
// plus its seed, and `phase` is the step count times a salt.
template <Type kType>
void RoundStochastically(float* values, int64_t start, int count, uint32_t phase) {
  constexpr int kDropped = kType == Type::kFloat16 ? 13 : 16;
  for (int i = 0; i < count; i += kLanes) {
    U32 mixed = (U32(LaneNumbers()) + uint32_t(start + i)) * kWeyl;
    U32 draw = (mixed ^ mixed >> 15) * kGolden + phase;
    F32 x = Load<F32>(values + i), size = F32(MagnitudeBits(x)), lift = {};
    if (kType == Type::kFloat16) lift = size < 0x1p-14f ? Splat(0x1p-14f) : lift;
    F32 rounded =
        F32((U32(size + lift) + (draw >> (32 - kDropped))) >> kDropped << kDropped) - lift;
    Store(values + i, I32(size) < 0x7F800000 ? F32(U32(rounded) | (U32(x) & 0x80000000)) : x);
  }
}

}  // namespace
}  // namespace quantopt
