// Lets the AVX-512 build run on an AVX2 processor: each intrinsic that it uses, written from
// narrower ones as the instruction set reference defines it.
#include <immintrin.h>

#include <cstring>

template <class Wide, class Half>
Wide Join(Half low, Half high) {
  Half halves[] = {low, high};
  Wide wide;
  std::memcpy(&wide, halves, sizeof wide);
  return wide;
}

template <class Half, class Wide>
Half Part(Wide wide, int i) {
  Half halves[2];
  std::memcpy(halves, &wide, sizeof wide);
  return halves[i];
}

inline __m256i Truncated(__m512i x) {
  __v16hi result;
  for (int i = 0; i < 16; ++i) result[i] = short(__v16si(x)[i]);
  return __m256i(result);
}

inline __m512i Permuted(__m512i order, __m512i x) {
  __v16si result;
  for (int i = 0; i < 16; ++i) result[i] = __v16si(x)[__v16si(order)[i] & 15];
  return __m512i(result);
}

inline __m512i PermutedWords(__m512i a, __m512i order, __m512i b) {
  __v32hi result;
  for (int i = 0; i < 32; ++i)
    result[i] = __v32hi(__v32hi(order)[i] & 32 ? b : a)[__v32hi(order)[i] & 31];
  return __m512i(result);
}

inline int SignBits(__m512i x) {
  return _mm256_movemask_ps(Part<__m256>(x, 0)) | _mm256_movemask_ps(Part<__m256>(x, 1)) << 8;
}

#define BOTH(Wide, expression) \
  Join<Wide>([&](int h) { return expression; }(0), [&](int h) { return expression; }(1))
#define PS(x) Part<__m256>(x, h)
#define SI(x) Part<__m256i>(x, h)
#define EIGHT_BYTES(x) _mm_cvtsi64_si128(Part<long long>(x, h))

#define _mm512_fmadd_ps(a, b, c) BOTH(__m512, _mm256_fmadd_ps(PS(a), PS(b), PS(c)))
#define _mm512_sqrt_ps(x) BOTH(__m512, _mm256_sqrt_ps(PS(x)))
#define _mm512_min_ps(a, b) BOTH(__m512, _mm256_min_ps(PS(a), PS(b)))
#define _mm512_max_ps(a, b) BOTH(__m512, _mm256_max_ps(PS(a), PS(b)))
#define _mm512_cvtepi8_epi32(x) BOTH(__m512i, _mm256_cvtepi8_epi32(EIGHT_BYTES(x)))
#define _mm512_cvtepu8_epi32(x) BOTH(__m512i, _mm256_cvtepu8_epi32(EIGHT_BYTES(x)))
#define _mm512_cvtepu16_epi32(x) BOTH(__m512i, _mm256_cvtepu16_epi32(Part<__m128i>(x, h)))
#define _mm512_cvtph_ps(x) BOTH(__m512, _mm256_cvtph_ps(Part<__m128i>(x, h)))
#define _mm512_cvtps_ph(x, mode) BOTH(__m256i, _mm256_cvtps_ph(PS(x), mode))
#define _mm512_packs_epi32(a, b) BOTH(__m512i, _mm256_packs_epi32(SI(a), SI(b)))
#define _mm512_packs_epi16(a, b) BOTH(__m512i, _mm256_packs_epi16(SI(a), SI(b)))
#define _mm512_packus_epi16(a, b) BOTH(__m512i, _mm256_packus_epi16(SI(a), SI(b)))
#define _mm512_cvtepi32_epi16(x) Truncated(x)
#define _mm512_cvtps_epi32(x) BOTH(__m512i, _mm256_cvtps_epi32(PS(x)))
#define _mm512_stream_ps(p, x) \
  (_mm256_stream_ps(p, Part<__m256>(x, 0)), _mm256_stream_ps(p + 8, Part<__m256>(x, 1)))
#define _mm512_permutexvar_epi32(order, x) Permuted(order, x)
#define _mm512_permutex2var_epi16(a, order, b) PermutedWords(a, order, b)
#define _mm512_movepi32_mask(x) SignBits(x)
