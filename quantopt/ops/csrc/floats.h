// Moves runs of values between an array's own type and float32, so that types add no instances of
// the kernel's loop. The float32 side must have room for a whole last vector.
#pragma once

#include "job.h"
#include "simd.h"

namespace quantopt {
namespace {

constexpr int Width(Type type) { return type == Type::kFloat32 ? 4 : type == Type::kSign ? 1 : 2; }

// Loads a vector, or only its first `count` values if there are no more.
QUANTOPT_INLINE F32 LoadFirst(const float* from, int count) {
  if (count >= kLanes) return Load<F32>(from);
  F32 values = {};
  __builtin_memcpy(&values, from, 4 * count);
  return values;
}

template <class Convert>
QUANTOPT_INLINE void LoadHalves(const char* from, float* to, int count, Convert convert) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) Store(to + i, convert(from + 2 * i));
  if (i < count) {
    char tail[2 * kLanes] = {};
    __builtin_memcpy(tail, from + 2 * i, 2 * (count - i));
    Store(to + i, convert(tail));
  }
}

// Returns `count` values from `start` on: the array's own memory if it is float32, else `scratch`.
inline const float* Read(const Array& array, int64_t start, int count, float* scratch) {
  const char* from = array.in + start * Width(array.type);
  if (array.type == Type::kFloat32) return reinterpret_cast<const float*>(from);
  if (array.type == Type::kFloat16) {
    LoadHalves(from, scratch, count, [](const char* p) { return LoadF16(p); });
  } else {
    LoadHalves(from, scratch, count, [](const char* p) { return LoadBf16(p); });
  }
  return scratch;
}

// Returns where to put float32 values that Commit will then move into the array.
inline float* Target(const Array& array, int64_t start, float* scratch) {
  return array.type == Type::kFloat32 ? reinterpret_cast<float*>(array.out) + start : scratch;
}

template <int kWidth, class Convert>
QUANTOPT_INLINE void StoreNarrow(const float* from, char* to, int count, Convert convert) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) convert(to + kWidth * i, Load<F32>(from + i));
  if (i < count) {
    char tail[kWidth * kLanes];
    convert(tail, Load<F32>(from + i));
    __builtin_memcpy(to + kWidth * i, tail, kWidth * (count - i));
  }
}

QUANTOPT_INLINE void StoreBf16(char* to, F32 x) {
  U32 rounded = (U32(x) + 0x7FFF + (U32(x) >> 16 & 1)) >> 16;
  StoreU16(to, x == x ? rounded : Splat(0x7FC0u));
}

// -1, 0 and 1 as they are, and NaN as -128.
QUANTOPT_INLINE I32 SignByte(F32 x) { return Truncate(Max(x, Splat(-128.0f))); }

inline void StoreSigns(const float* from, char* to, int count) {
  int i = 0;
  auto sign = [&](int vector) { return SignByte(Load<F32>(from + i + vector * kLanes)); };
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    Store(to + i, Narrow<true>(sign(0), sign(1), sign(2), sign(3)));
  }
  for (; i < count; ++i) to[i] = char(SignByte(Splat(from[i]))[0]);
}

inline void Commit(const Array& array, int64_t start, int count, const float* values) {
  char* to = array.out + start * Width(array.type);
  switch (array.type) {
    case Type::kFloat32:
      return;
    case Type::kBfloat16:
      return StoreNarrow<2>(values, to, count, [](char* p, F32 x) { StoreBf16(p, x); });
    case Type::kFloat16:
      return StoreNarrow<2>(values, to, count, [](char* p, F32 x) { StoreF16(p, x); });
    case Type::kSign:
      return StoreSigns(values, to, count);
  }
}

}  // namespace
}  // namespace quantopt
