// The innermost loops: a rule over a tile's vectors, whose moments are floats or codes.
#pragma once

#include "job.h"
#include "prefetch.h"
#include "simd.h"
#include "streams.h"
#include "tiles.h"

namespace quantopt {
namespace {

// Steps `count` values from `first` on, which fill no vector. They take the same arithmetic
// as the others, through padded copies.
template <class R, class Form>
__attribute__((noinline)) void StepFew(const Job& job, const R& rule, const Streams& s, int first,
                                       int count, F32* moments) {
  const int offset = Form::kWidth * first, bytes = Form::kWidth * count;
  F32 grad = {}, out = {};
  __builtin_memcpy(&grad, static_cast<const char*>(s.grad) + offset, bytes);
  if (Form::kInPlace) __builtin_memcpy(&out, static_cast<const char*>(s.param) + offset, bytes);
  const Form form(job, {&grad, &out, &out, s.grad_scale, s.start + first});
  form.Write(0, {form.Result(0, 0, rule.Step(form.Gradient(0), moments))});
  __builtin_memcpy(static_cast<char*>(s.out) + offset, &out, bytes);
}

// A tile's moments as float32.
struct FloatMoments {
  const float* old[kMaxMoments];
  float* next[kMaxMoments];
};

template <class R, class Form>
void StepFloatMoments(const Job& job, const R& shared, const Streams& s, FloatMoments moments,
                      int count) {
  const R rule = shared;  // No store can change a copy, so it stays in registers.
  const Form form(job, s);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    F32 m[kMaxMoments];
    for (int k = 0; k < R::kMoments; ++k) m[k] = Load<F32>(moments.old[k] + i);
    form.Write(i, {form.Result(i, 0, rule.Step(form.Gradient(i), m))});
    for (int k = 0; k < R::kMoments; ++k) Store(moments.next[k] + i, m[k]);
  }
  if (i == count) return;
  F32 m[kMaxMoments] = {};
  for (int k = 0; k < R::kMoments; ++k)
    __builtin_memcpy(m + k, moments.old[k] + i, 4 * (count - i));
  StepFew<R, Form>(job, shared, s, i, count - i, m);
  for (int k = 0; k < R::kMoments; ++k)
    __builtin_memcpy(moments.next[k] + i, m + k, 4 * (count - i));
}

// Decodes, steps and measures each block that fills a vector. With kUsual the rule takes its
// shortest way and every signed block is linear, so there are fewer operations and values to hold.
//
// A block is some whole runs and then a tail. The tail's last vector ends with the block, so it may
// repeat values of the vector before. The tail is therefore read first and written last, and such
// values get the same result twice.
template <bool kUsual, class R, class Form, class... Cursors>
QUANTOPT_INLINE void StepVectors(const R& rule, const Form& form, const Tile& tile,
                                 Prefetcher ahead, Cursors... cursors) {
  auto direction = [&](int64_t i, F32* m) QUANTOPT_INLINE_LAMBDA {
    int k = 0;
    ((m[k++] = cursors.Get(i, kUsual)), ...);
    rule.FromCoded(m, cursors...);
    const F32 found = rule.Step(form.Gradient(i), m);
    R::ToCoded(m);
    return found;
  };
  for (int64_t b = 0, blocks = tile.blocks; b < blocks; ++b) {
    const int64_t start = tile.offsets[b], end = tile.offsets[b + 1];
    if (__builtin_expect(end - start < kLanes, 0)) continue;
    const int64_t tail = end - ((end - start) & (kRun - 1));
    (cursors.Begin(b, start), ...);

    F32 held[kRunVectors];
    I32 held_codes[kRunVectors][R::kMoments];
#pragma GCC unroll 1
    for (int64_t next = tail, v = 0; next < end; next += kLanes, ++v) {
      const int64_t i = Min(next, end - kLanes);
      ahead.Step(i, kLanes, Form::kWidth);
      F32 m[R::kMoments];
      held[v] = form.Result(i, 0, direction(i, m));
      const I32 fresh = LaneNumbers() >= int32_t(next - i);
      int k = 0;
      ((cursors.Put(i, m[k], fresh, held_codes[v][k]), ++k), ...);
    }

    for (int64_t i = start; i < tail; i += kRun) {
      ahead.Step(i, kRun, Form::kWidth), (cursors.Fetch(i), ...);
      I32 codes[R::kMoments][kRunVectors];
#pragma GCC unroll 2
      for (int pair = 0; pair < kRunVectors; pair += 2) {  // More at once would spill registers.
        const int64_t at = i + pair * kLanes;
        F32 m[2][R::kMoments], results[2];
        for (int v = 0; v < 2; ++v)
          results[v] = form.Result(i, pair + v, direction(at + v * kLanes, m[v]));
        form.Write(at, results);
        for (int v = 0, k = 0; v < 2; ++v, k = 0)
          ((cursors.Put(at + v * kLanes, m[v][k], Splat(-1), codes[k][pair + v]), ++k), ...);
      }
      int k = 0;
      (cursors.WriteGuesses(i, codes[k++]), ...);
    }

#pragma GCC unroll 1
    for (int64_t next = tail, v = 0; next < end; next += kLanes, ++v) {
      const int64_t i = Min(next, end - kLanes);
      form.Write(i, {held[v]});
      int k = 0;
      (cursors.WriteGuesses(i, {held_codes[v][k++]}), ...);
    }
    (cursors.End(b), ...);
  }
}

// Steps the blocks that fill no vector. `step` is a StepFew.
template <class R, class Step, class... Coders>
__attribute__((noinline)) void StepStubs(const Job& job, const R& rule, const Streams& s,
                                         const Tile& tile, Step step, Coders&... coders) {
  for (int b = 0; b < tile.blocks; ++b) {
    if (tile.length(b) >= kLanes) continue;
    F32 m[] = {coders.GetStub(tile, b)...};
    rule.FromCoded(m, coders.StubCursor(tile, b)...);
    step(job, rule, s, tile.offsets[b], tile.length(b), m);
    R::ToCoded(m);
    int k = 0;
    (coders.PutStub(tile, b, m[k++]), ...);
  }
}

template <class R, class Form, class... Coders>
__attribute__((noinline)) void StepBlocks(const Job& job, const R& shared, const Streams& s,
                                          const Tile& tile, Prefetcher ahead, Coders&... coders) {
  const R rule = shared;  // No store can change a copy, so it stays in registers.
  const Form form(job, s);
  if (kSpecializes && rule.usual && (coders.AllLinear(tile) && ...)) {
    StepVectors<true>(rule, form, tile, ahead, coders.MakeCursor(tile)...);
  } else {
    StepVectors<false>(rule, form, tile, ahead, coders.MakeCursor(tile)...);
  }
  if (tile.has_stubs) StepStubs(job, shared, s, tile, StepFew<R, Form>, coders...);
}

}  // namespace
}  // namespace quantopt
