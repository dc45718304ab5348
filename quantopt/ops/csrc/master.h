// A 24-bit weight as a 16-bit value and a byte, as in master.py. The floats must have room for four
// whole last vectors.
#pragma once

#include "stochastic.h"

namespace quantopt {
namespace {

template <Type kType>
void JoinWeights(float* values, const char* corrections, int count) {
  auto join = [&](int i, const char* bytes) {
    F32 x = Load<F32>(values + i), size = F32(MagnitudeBits(x));
    U32 extra = U32(LoadI8(bytes)) << (kDropped<kType> - 8);
    F32 lift = Lift<kType>(F32(Max(I32(U32(size) + extra), I32{})));
    Store(values + i, Resized(x, F32(Max(I32(U32(size + lift) + extra), I32{})) - lift));
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) join(i, corrections + i);
  if (i == count) return;
  char tail[kLanes] = {};
  __builtin_memcpy(tail, corrections + i, count - i);
  join(i, tail);
}

// Leaves in `values`, floats that the type holds exactly.
template <Type kType>
void SplitWeights(float* values, char* corrections, const Key key) {
  const int count = key.count;
  constexpr int kBits = kDropped<kType>;
  auto split = [&](int i) QUANTOPT_INLINE_LAMBDA {
    F32 x = Load<F32>(values + i), size = F32(MagnitudeBits(x)), lift = Lift<kType>(size);
    U32 bits = U32(size + lift) + key.Bits(kBits - 8, i);
    U32 nearest = (bits + (1 << (kBits - 1))) >> kBits << kBits;
    Store(values + i, Resized(x, F32(nearest) - lift));
    return I32(bits - nearest) >> (kBits - 8) & (I32(size) < 0x7F800000);
  };
  for (int i = 0; i < count; i += 4 * kLanes) {
    I8 bytes =
        Narrow<true>(split(i), split(i + kLanes), split(i + 2 * kLanes), split(i + 3 * kLanes));
    if (i + 4 * kLanes <= count) {
      Store(corrections + i, bytes);
    } else {
      __builtin_memcpy(corrections + i, &bytes, count - i);
    }
  }
}

}  // namespace
}  // namespace quantopt
