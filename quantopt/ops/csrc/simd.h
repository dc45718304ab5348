// Vector types and the few operations that compilers do not spell well: the only intrinsics.
// Everything has internal linkage, so that no instruction set's code can stand in for another's.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The kernel is written for x86-64 and 64-bit ARM."
#endif

#define QUANTOPT_INLINE_LAMBDA __attribute__((always_inline))
#define QUANTOPT_INLINE inline QUANTOPT_INLINE_LAMBDA

namespace quantopt {
namespace {

#if defined(QUANTOPT_avx512)
constexpr int kLanes = 16;
#elif defined(QUANTOPT_avx2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Whether a common case gets a loop of its own. Few processors have only SSE2, and leaving those
// loops out there shortens everyone's build.
#if defined(QUANTOPT_sse2)
constexpr bool kSpecializes = false;
#else
constexpr bool kSpecializes = true;
#endif

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));

typedef int8_t I8 __attribute__((vector_size(4 * kLanes)));
typedef uint8_t U8 __attribute__((vector_size(4 * kLanes)));

// Four vectors of codes.
template <bool kSigned>
using Narrowed = std::conditional_t<kSigned, I8, U8>;

// The codes that are unpacked at once. That is no more than half a usual block of 4-bit codes.
constexpr int kBytes = kLanes == 4 ? 16 : 32;
typedef uint8_t Bytes __attribute__((vector_size(kBytes)));

template <class V>
QUANTOPT_INLINE V Load(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
QUANTOPT_INLINE void Store(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

QUANTOPT_INLINE F32 Splat(float x) { return x - F32{}; }
QUANTOPT_INLINE I32 Splat(int32_t x) { return x - I32{}; }
QUANTOPT_INLINE U32 Splat(uint32_t x) { return x - U32{}; }
QUANTOPT_INLINE F32 ToFloat(I32 x) { return __builtin_convertvector(x, F32); }
QUANTOPT_INLINE I32 Truncate(F32 x) { return __builtin_convertvector(x, I32); }
QUANTOPT_INLINE I32 MagnitudeBits(F32 x) { return I32(x) & 0x7FFFFFFF; }
QUANTOPT_INLINE I32 Abs(I32 x) { return x < 0 ? -x : x; }

template <class V>
QUANTOPT_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
QUANTOPT_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

QUANTOPT_INLINE I32 LaneNumbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<I32>(kNumbers);
}

// Each instruction set defines:
//   Fma, Sqrt, Round
//   LoadI8, LoadU8, LoadU16, LoadF16   kLanes narrow values, widened
//   Narrow                             four vectors as int8 if kSigned or else uint8, saturating
//   StoreU16, StoreF16                 the low halves; rounded to nearest
//   WithSign(code, x)                  -code where x is negative; code is 0 where x is
// AVX also defines Min and Max for floats, which GCC would turn into a comparison and a blend.

#if defined(QUANTOPT_avx512)

QUANTOPT_INLINE F32 Min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
QUANTOPT_INLINE F32 Max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
QUANTOPT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
QUANTOPT_INLINE F32 Sqrt(F32 x) { return _mm512_sqrt_ps(x); }
QUANTOPT_INLINE I32 Round(F32 x) { return I32(_mm512_cvtps_epi32(x)); }
QUANTOPT_INLINE I32 LoadI8(const void* p) { return I32(_mm512_cvtepi8_epi32(Load<__m128i>(p))); }
QUANTOPT_INLINE I32 LoadU8(const void* p) { return I32(_mm512_cvtepu8_epi32(Load<__m128i>(p))); }
QUANTOPT_INLINE U32 LoadU16(const void* p) { return U32(_mm512_cvtepu16_epi32(Load<__m256i>(p))); }
QUANTOPT_INLINE F32 LoadF16(const void* p) { return _mm512_cvtph_ps(Load<__m256i>(p)); }
QUANTOPT_INLINE void StoreU16(void* p, U32 x) { Store(p, _mm512_cvtepi32_epi16(__m512i(x))); }
QUANTOPT_INLINE void StoreF16(void* p, F32 x) { Store(p, _mm512_cvtps_ph(x, 0)); }
QUANTOPT_INLINE I32 WithSign(I32 code, F32 x) { return I32(x) < 0 ? -code : code; }

template <bool kSigned>
QUANTOPT_INLINE Narrowed<kSigned> Narrow(I32 a, I32 b, I32 c, I32 d) {
  __m512i ab = _mm512_packs_epi32(__m512i(a), __m512i(b));
  __m512i cd = _mm512_packs_epi32(__m512i(c), __m512i(d));
  __m512i bytes = kSigned ? _mm512_packs_epi16(ab, cd) : _mm512_packus_epi16(ab, cd);
  I32 order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Narrowed<kSigned>(_mm512_permutexvar_epi32(__m512i(order), bytes));
}

#elif defined(QUANTOPT_avx2)

QUANTOPT_INLINE __m128i Load8(const void* p) { return _mm_cvtsi64_si128(Load<int64_t>(p)); }
QUANTOPT_INLINE __m128i Low(I32 x) { return _mm256_castsi256_si128(__m256i(x)); }
QUANTOPT_INLINE __m128i High(I32 x) { return _mm256_extracti128_si256(__m256i(x), 1); }

QUANTOPT_INLINE F32 Min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
QUANTOPT_INLINE F32 Max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
QUANTOPT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
QUANTOPT_INLINE F32 Sqrt(F32 x) { return _mm256_sqrt_ps(x); }
QUANTOPT_INLINE I32 Round(F32 x) { return I32(_mm256_cvtps_epi32(x)); }
QUANTOPT_INLINE I32 LoadI8(const void* p) { return I32(_mm256_cvtepi8_epi32(Load8(p))); }
QUANTOPT_INLINE I32 LoadU8(const void* p) { return I32(_mm256_cvtepu8_epi32(Load8(p))); }
QUANTOPT_INLINE U32 LoadU16(const void* p) { return U32(_mm256_cvtepu16_epi32(Load<__m128i>(p))); }
QUANTOPT_INLINE F32 LoadF16(const void* p) { return _mm256_cvtph_ps(Load<__m128i>(p)); }
QUANTOPT_INLINE void StoreF16(void* p, F32 x) { Store(p, _mm256_cvtps_ph(x, 0)); }

QUANTOPT_INLINE void StoreU16(void* p, U32 x) {
  Store(p, _mm_packus_epi32(Low(I32(x)), High(I32(x))));
}

QUANTOPT_INLINE I32 WithSign(I32 code, F32 x) {
  return I32(_mm256_sign_epi32(__m256i(code), __m256i(x)));
}

template <bool kSigned>
QUANTOPT_INLINE Narrowed<kSigned> Narrow(I32 a, I32 b, I32 c, I32 d) {
  __m256i ab = _mm256_packs_epi32(__m256i(a), __m256i(b));
  __m256i cd = _mm256_packs_epi32(__m256i(c), __m256i(d));
  __m256i bytes = kSigned ? _mm256_packs_epi16(ab, cd) : _mm256_packus_epi16(ab, cd);
  I32 order = {0, 4, 1, 5, 2, 6, 3, 7};
  return Narrowed<kSigned>(_mm256_permutevar8x32_epi32(bytes, __m256i(order)));
}

#elif defined(QUANTOPT_sse2)

QUANTOPT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return a * b + c; }
QUANTOPT_INLINE F32 Sqrt(F32 x) { return _mm_sqrt_ps(x); }
QUANTOPT_INLINE I32 Round(F32 x) { return I32(_mm_cvtps_epi32(x)); }
QUANTOPT_INLINE I32 WithSign(I32 code, F32 x) { return I32(x) < 0 ? -code : code; }

QUANTOPT_INLINE I32 RepeatBytes(const void* p) {
  __m128i bytes = _mm_cvtsi32_si128(Load<int32_t>(p));
  __m128i words = _mm_unpacklo_epi8(bytes, bytes);
  return I32(_mm_unpacklo_epi16(words, words));
}

QUANTOPT_INLINE I32 LoadI8(const void* p) { return RepeatBytes(p) >> 24; }
QUANTOPT_INLINE I32 LoadU8(const void* p) { return RepeatBytes(p) & 0xFF; }

QUANTOPT_INLINE U32 LoadU16(const void* p) {
  return U32(_mm_unpacklo_epi16(_mm_cvtsi64_si128(Load<int64_t>(p)), _mm_setzero_si128()));
}

QUANTOPT_INLINE void StoreU16(void* p, U32 x) {
  __m128i extended = __m128i(I32(x << 16) >> 16);
  Store(p, _mm_cvtsi128_si64(_mm_packs_epi32(extended, extended)));
}

QUANTOPT_INLINE F32 LoadF16(const void* p) {
  U32 half = LoadU16(p);
  I32 magnitude = I32(half & 0x7FFF);
  I32 normal = (magnitude << 13) + (magnitude >= 0x7C00 ? Splat(224 << 23) : Splat(112 << 23));
  I32 subnormal = I32(ToFloat(magnitude) * 0x1p-24f);
  return F32(U32(magnitude < 0x400 ? subnormal : normal) | (half & 0x8000) << 16);
}

QUANTOPT_INLINE void StoreF16(void* p, F32 x) {
  I32 bits = MagnitudeBits(x);
  I32 normal = Min((bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, Splat(0x7C00));
  // The last place of 0.5 is that of a subnormal half, so the addition does the rounding.
  I32 subnormal = I32(F32(bits) + 0.5f) - I32(Splat(0.5f));
  I32 half = bits > 0x7F800000 ? Splat(0x7E00) : bits < (113 << 23) ? subnormal : normal;
  StoreU16(p, U32(half) | (U32(x) >> 16 & 0x8000));
}

template <bool kSigned>
QUANTOPT_INLINE Narrowed<kSigned> Narrow(I32 a, I32 b, I32 c, I32 d) {
  __m128i ab = _mm_packs_epi32(__m128i(a), __m128i(b));
  __m128i cd = _mm_packs_epi32(__m128i(c), __m128i(d));
  return Narrowed<kSigned>(kSigned ? _mm_packs_epi16(ab, cd) : _mm_packus_epi16(ab, cd));
}

#elif defined(QUANTOPT_neon)

QUANTOPT_INLINE F32 Fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
QUANTOPT_INLINE F32 Sqrt(F32 x) { return vsqrtq_f32(x); }
QUANTOPT_INLINE I32 Round(F32 x) { return vcvtnq_s32_f32(x); }
QUANTOPT_INLINE I32 WithSign(I32 code, F32 x) { return I32(x) < 0 ? -code : code; }
QUANTOPT_INLINE U32 LoadU16(const void* p) { return vmovl_u16(Load<uint16x4_t>(p)); }
QUANTOPT_INLINE F32 LoadF16(const void* p) { return vcvt_f32_f16(Load<float16x4_t>(p)); }
QUANTOPT_INLINE void StoreU16(void* p, U32 x) { Store(p, vmovn_u32(x)); }
QUANTOPT_INLINE void StoreF16(void* p, F32 x) { Store(p, vcvt_f16_f32(x)); }

QUANTOPT_INLINE I32 LoadI8(const void* p) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(Load<uint32_t>(p)))));
}

QUANTOPT_INLINE I32 LoadU8(const void* p) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(Load<uint32_t>(p))))));
}

template <bool kSigned>
QUANTOPT_INLINE Narrowed<kSigned> Narrow(I32 a, I32 b, I32 c, I32 d) {
  int16x8_t ab = vqmovn_high_s32(vqmovn_s32(a), b), cd = vqmovn_high_s32(vqmovn_s32(c), d);
  if constexpr (kSigned)
    return I8(vqmovn_high_s16(vqmovn_s16(ab), cd));
  else
    return U8(vqmovun_high_s16(vqmovun_s16(ab), cd));
}

#endif

// Stores one, two or four vectors of codes as bytes, clipped to [least, most].
template <bool kSigned, int kCount>
QUANTOPT_INLINE void StoreCodes(void* to, const I32 (&codes)[kCount], int least, int most) {
  using Codes = Narrowed<kSigned>;
  using Code = std::conditional_t<kSigned, int8_t, uint8_t>;
  Codes bytes = Narrow<kSigned>(codes[0], codes[1 % kCount], codes[2 % kCount], codes[3 % kCount]);
  if (most < (kSigned ? 127 : 255)) bytes = Min(bytes, Codes{} + Code(most));
  bytes = Max(bytes, Codes{} + Code(least));
  __builtin_memcpy(to, &bytes, kCount * kLanes);
}

QUANTOPT_INLINE F32 LoadBf16(const void* p) {
#if defined(QUANTOPT_avx2)
  const I32 spread = {0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                      0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF};
  return F32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Load<__m128i>(p)), __m256i(spread)));
#else
  return F32(LoadU16(p) << 16);
#endif
}

// The high halves of two vectors' lanes, in order.
QUANTOPT_INLINE U32 HighHalves(U32 a, U32 b) {
#if defined(QUANTOPT_avx512)
  return U32(_mm512_permutex2var_epi16(__m512i(a), __m512i(LaneNumbers() * 0x40004 + 0x30001),
                                       __m512i(b)));
#elif defined(QUANTOPT_avx2)
  return U32(
      _mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a >> 16), __m256i(b >> 16)), 0xD8));
#elif defined(QUANTOPT_sse2)
  return U32(_mm_packs_epi32(__m128i(I32(a) >> 16), __m128i(I32(b) >> 16)));
#else
  return U32(vuzp2q_u16(uint16x8_t(a), uint16x8_t(b)));
#endif
}

// `to` is aligned. Other threads see such stores only after FinishStoresPastCache.
QUANTOPT_INLINE void StorePastCache(float* to, F32 x) {
#if defined(QUANTOPT_avx512)
  _mm512_stream_ps(to, x);
#elif defined(QUANTOPT_avx2)
  _mm256_stream_ps(to, x);
#elif defined(QUANTOPT_sse2)
  _mm_stream_ps(to, x);
#else
  Store(to, x);  // ARM cores notice a run of stores by themselves.
#endif
}

QUANTOPT_INLINE void FinishStoresPastCache() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

#if defined(__clang__)
#define QUANTOPT_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define QUANTOPT_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, I32{__VA_ARGS__})
#endif

// Where lane `i` comes from, of two vectors laid end to end, when runs of `width` lanes are taken
// from them in turn: the even runs, or the odd ones.
constexpr int Source(int i, int width, bool odd) {
  return (i & ~width) + (i & width ? kLanes : 0) + (odd ? width : 0);
}

template <int kWidth, bool kOdd>
QUANTOPT_INLINE I32 Interleave(I32 a, I32 b) {
#define QUANTOPT_FOUR(i)                                                             \
  Source(i, kWidth, kOdd), Source(i + 1, kWidth, kOdd), Source(i + 2, kWidth, kOdd), \
      Source(i + 3, kWidth, kOdd)
#if defined(QUANTOPT_avx512)
  return QUANTOPT_SHUFFLE(a, b, QUANTOPT_FOUR(0), QUANTOPT_FOUR(4), QUANTOPT_FOUR(8),
                          QUANTOPT_FOUR(12));
#elif defined(QUANTOPT_avx2)
  return QUANTOPT_SHUFFLE(a, b, QUANTOPT_FOUR(0), QUANTOPT_FOUR(4));
#else
  return QUANTOPT_SHUFFLE(a, b, QUANTOPT_FOUR(0));
#endif
}

// Reduces each of kLanes vectors: lane i of the result comes from vectors[i].
template <int kCount = kLanes, class Op>
QUANTOPT_INLINE I32 ReduceEach(const I32* vectors, Op op) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kCount / 2;
    I32 a = ReduceEach<kHalf>(vectors, op), b = ReduceEach<kHalf>(vectors + kHalf, op);
    return op(Interleave<kHalf, false>(a, b), Interleave<kHalf, true>(a, b));
  }
}

// A bit for each lane that is set in `mask`.
QUANTOPT_INLINE uint32_t LaneBits(I32 mask) {
#if defined(QUANTOPT_avx512)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(QUANTOPT_avx2)
  return _mm256_movemask_ps(F32(mask));
#elif defined(QUANTOPT_sse2)
  return _mm_movemask_ps(F32(mask));
#else
  return vaddvq_s32(mask & I32{1, 2, 4, 8});
#endif
}

// Flushes denormals to zero while it lives, as XLA does, whichever thread runs the kernel.
class FlushDenormals {
 public:
#if defined(__x86_64__)
  FlushDenormals() : saved_(_mm_getcsr()) { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#else
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | 1 << 24) : "memory");
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#endif

 private:
  uint64_t saved_;
};

}  // namespace
}  // namespace quantopt
