// The innermost loops: a rule over a run of vectors, whose moments are floats or codes.
#pragma once

#include "job.h"
#include "simd.h"
#include "tiles.h"

namespace quantopt {
namespace {

constexpr int kSharedScalars = sizeof(SharedScalars) / sizeof(float);

// A tile's float32 values. `out` takes the new parameters or the direction.
struct Streams {
  const float *grad, *param, *old[kMaxMoments];
  float *out, *next[kMaxMoments];
};

// Whether the loops compute new parameters, and not a direction.
inline bool InPlace(const Job& job) {
  return job.output == Output::kParameter || job.output == Output::kMove;
}

// Steps one vector: the rule, and in place the parameters too.
template <class R, bool kInPlace>
struct Stepper {
  const R rule;
  const F32 rate, shrink;
  const I32 decays;  // Keeps an infinite parameter out of a product with zero.
  const float *grad, *param;

  QUANTOPT_INLINE Stepper(const float* scalars, const Streams& s)
      : rule(scalars + kSharedScalars),
        rate(Splat(-Load<SharedScalars>(scalars).rate)),
        shrink(Splat(-Load<SharedScalars>(scalars).shrink)),
        decays(shrink != 0),
        grad(s.grad),
        param(s.param) {}

  // Steps the moments, and returns what belongs in `out`. Coded moments come and go decoded.
  template <bool kCoded>
  QUANTOPT_INLINE F32 Step(int64_t i, F32* m) const {
    if (kCoded) R::FromCoded(m);
    F32 result = rule.Step(Load<F32>(grad + i), m);
    if (kCoded) R::ToCoded(m);
    if (!kInPlace) return result;
    F32 p = Load<F32>(param + i);
    return p + Fma(rate, result, shrink * F32(I32(p) & decays));
  }
};

template <class R, bool kCoded, bool kInPlace>
__attribute__((noinline)) void StepVectors(const float* scalars, const Streams& streams,
                                           int count) {
  const Stepper<R, kInPlace> stepper(scalars, streams);
  const Streams s = streams;
  for (int i = 0; i < count; i += kLanes) {
    F32 m[kMaxMoments];
    for (int k = 0; k < R::kMoments; ++k) m[k] = Load<F32>(s.old[k] + i);
    Store(s.out + i, stepper.template Step<kCoded>(i, m));
    for (int k = 0; k < R::kMoments; ++k) Store(s.next[k] + i, m[k]);
  }
}

// A last partial vector takes the same code through padded copies, so it gives the same bits.
template <class R, bool kCoded>
void StepValues(const Job& job, const Streams& s, int count) {
  auto step = InPlace(job) ? StepVectors<R, kCoded, true> : StepVectors<R, kCoded, false>;
  int whole = count / kLanes * kLanes, bytes = 4 * (count - whole);
  if (whole > 0) step(job.scalars, s, whole);
  if (bytes == 0) return;
  float grad[kLanes] = {}, out[kLanes] = {}, m[kMaxMoments][kLanes] = {};
  __builtin_memcpy(grad, s.grad + whole, bytes);
  if (InPlace(job)) __builtin_memcpy(out, s.param + whole, bytes);
  for (int k = 0; k < R::kMoments; ++k) __builtin_memcpy(m[k], s.old[k] + whole, bytes);
  step(job.scalars, {grad, out, {m[0], m[1], m[2]}, out, {m[0], m[1], m[2]}}, kLanes);
  __builtin_memcpy(s.out + whole, out, bytes);
  for (int k = 0; k < R::kMoments; ++k) __builtin_memcpy(s.next[k] + whole, m[k], bytes);
}

// A vector's step is one long chain of dependent operations. Two at once keep a core busier.
constexpr int kTogether = 2;

// Decodes, steps and measures the whole vectors of each block. With `bypass`, `s.out` and every
// block are aligned to vectors, and the direction is stored past the cache. Each run of values
// fetches from `fast` twice and from `slow` once.
template <class R, bool kInPlace, class... Coders>
__attribute__((noinline)) void StepBlocks(const float* scalars, const Streams& s, const Tile& tile,
                                          bool bypass, Prefetcher fast, Prefetcher slow,
                                          Coders&... coders) {
  const Stepper<R, kInPlace> stepper(scalars, s);
  float* const out = s.out;
  const int blocks = tile.blocks;
  for (int64_t b = 0; b < blocks; ++b) {
    const int64_t start = tile.offsets[b], end = tile.offsets[b + 1];
    auto step = [&](auto linear, auto... cursors) QUANTOPT_INLINE_LAMBDA {
      auto several = [&](int64_t first, auto count) QUANTOPT_INLINE_LAMBDA {
        F32 m[count][sizeof...(cursors)], result[count];
        for (int v = 0; v < count; ++v) {
          int k = 0;
          ((m[v][k++] = cursors.Get(first + v * kLanes, linear)), ...);
          stepper.rule.AllowForRounding(m[v], cursors...);
          result[v] = stepper.template Step<true>(first + v * kLanes, m[v]);
        }
        for (int v = 0; v < count; ++v) {
          const int64_t i = first + v * kLanes;
          if (!kInPlace && bypass) {
            StorePastCache(out + i, result[v]);
          } else {
            Store(out + i, result[v]);
          }
          int k = 0;
          (cursors.Put(i, m[v][k++]), ...);
        }
      };
      int64_t i = start;
      for (; i <= end - kRun; i += kRun) {
        fast.Fetch(), fast.Fetch(), slow.Fetch();
#pragma GCC unroll 2
        for (int at = 0; at < kRun; at += kTogether * kLanes) {
          several(i + at, std::integral_constant<int, kTogether>());
        }
      }
#pragma GCC unroll 1
      for (; __builtin_expect(i <= end - kLanes, 0); i += kLanes)
        several(i, std::integral_constant<int, 1>());
      (coders.End(b, cursors.stats), ...);
    };
    // Each case is compiled as a loop of its own, with no branch in it and fewer values to hold.
    if (!stepper.rule.usual) {
      step(std::false_type(), coders.Begin(b)...);
    } else if ((coders.IsLinear(b) && ...)) {
      step(std::true_type(), coders.Begin(b)...);
    } else {
      step(std::false_type(), coders.Begin(b)...);
    }
  }
}

// Steps the values that end a block and fill no vector.
template <class R, class... Coders>
void StepTails(const Job& job, const Streams& s, const Tile& tile, Coders&... coders) {
  for (int b = 0; b < tile.blocks; ++b) {
    const int count = tile.length(b) % kLanes, start = tile.offsets[b + 1] - count;
    if (count == 0) continue;
    const float* param = InPlace(job) ? s.param + start : nullptr;
    F32 m[] = {coders.DecodeTail(b, start, count)...};
    R(job.scalars + kSharedScalars).AllowForRounding(m, coders.Begin(b)...);
    const F32* next = m;
    Streams tail = {
        s.grad + start, param, {}, s.out + start, {coders.BeginTail(start, count, *next++)...}};
    for (int k = 0; k < R::kMoments; ++k) tail.old[k] = tail.next[k];
    StepValues<R, true>(job, tail, count);
    (coders.EndTail(b, start, count), ...);
  }
}

}  // namespace
}  // namespace quantopt
