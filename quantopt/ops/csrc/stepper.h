// The innermost loops: a rule over a tile's vectors, whose moments are floats or codes.
#pragma once

#include "job.h"
#include "prefetch.h"
#include "rules.h"
#include "simd.h"
#include "streams.h"
#include "tiles.h"

namespace quantopt {
namespace {

// Writes the output for `count` values from `first` on, which fill no vector. They take the same
// arithmetic as the others, through padded copies. `direction` is given their gradients.
template <class Form, class Direction>
__attribute__((noinline)) void WriteFew(const Job& job, const Streams& s, int first, int count,
                                        Direction direction) {
  const int offset = Form::kWidth * first, bytes = Form::kWidth * count;
  F32 grad = {}, out = {};
  __builtin_memcpy(&grad, static_cast<const char*>(s.grad) + offset, bytes);
  if (Form::kInPlace) __builtin_memcpy(&out, static_cast<const char*>(s.param) + offset, bytes);
  const Form form(job, {&grad, &out, &out, s.grad_scale, s.start + first});
  form.Write(0, {form.Result(0, 0, direction(form.Gradient(0)))});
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
    form.Write(i, {form.Result(i, 0, rule.Direction(rule.Advance(form.Gradient(i), m)))});
    for (int k = 0; k < R::kMoments; ++k) Store(moments.next[k] + i, m[k]);
  }
  if (i == count) return;
  F32 m[kMaxMoments] = {};
  for (int k = 0; k < R::kMoments; ++k)
    __builtin_memcpy(m + k, moments.old[k] + i, 4 * (count - i));
  WriteFew<Form>(job, s, i, count - i, [&](F32 g) { return rule.Direction(rule.Advance(g, m)); });
  for (int k = 0; k < R::kMoments; ++k)
    __builtin_memcpy(moments.next[k] + i, m + k, 4 * (count - i));
}

constexpr int kLag = 6 * kLanes;  // Outputs start at least this far behind the moments.

// What a rule's Advance has returned for a tile's values.
template <class R>
struct Quotients {
  // The extra keeps the two from aliasing in the cache.
  alignas(64) float tops[kScratchValues + 80];
  alignas(64) float squares[R::kDivides ? kScratchValues : 1];

  QUANTOPT_INLINE void Put(int64_t i, Quotient q) {
    Store(tops + i, q.top);
    if constexpr (R::kDivides) Store(squares + i, q.square);
  }

  QUANTOPT_INLINE Quotient Get(int64_t i) const {
    if constexpr (R::kDivides) return {Load<F32>(tops + i), Load<F32>(squares + i)};
    return {Load<F32>(tops + i)};
  }
};

// Decodes, advances and measures each block that fills a vector. With kUsual the rule takes its
// shortest way and every signed block is linear, so there are fewer operations and values to hold.
//
// A block's last vector ends with the block, so it may repeat values of the vector before. Outputs
// are written in the same loop, but some way behind and with no regard to blocks. A core can then
// overlap their roots and divisions with the rest. Returns how many of them have been written.
template <bool kUsual, class R, class Form, class... Cursors>
QUANTOPT_INLINE int64_t StepVectors(const R& rule, const Form& form, const Tile& tile,
                                    Prefetcher ahead, Quotients<R>& quotients, Cursors... cursors) {
  auto advance = [&](int64_t i, I32 fresh) QUANTOPT_INLINE_LAMBDA {
    F32 m[] = {cursors.Get(i, kUsual)...};
    rule.FromCoded(m, cursors...);
    quotients.Put(i, rule.Advance(form.Gradient(i), m));
    R::ToCoded(m);
    int k = 0;
    (cursors.Put(i, m[k++], fresh), ...);
  };
  int64_t written = 0;
  for (int64_t b = 0, blocks = tile.blocks; b < blocks; ++b) {
    const int64_t start = tile.offsets[b], end = tile.offsets[b + 1];
    if (__builtin_expect(end - start < kLanes, 0)) continue;
    auto write = [&](int64_t i) QUANTOPT_INLINE_LAMBDA {
      if (written + kLag > i) return;
      auto result = [&](int v) QUANTOPT_INLINE_LAMBDA {
        return form.Result(written, v, rule.Direction(quotients.Get(written + v * kLanes)));
      };
      form.Write(written, {result(0), result(1)});
      written += 2 * kLanes;
    };
    (cursors.Begin(b), ...);
    int64_t i = start;
    for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
      ahead.Step(i, 2 * kLanes, Form::kWidth), (cursors.Fetch(i), ...);
      write(i);
      advance(i, Splat(-1)), advance(i + kLanes, Splat(-1));
    }
#pragma GCC unroll 1
    for (; i < end; i += kLanes) {
      const int64_t at = Min(i, end - kLanes);
      ahead.Step(at, kLanes, Form::kWidth);
      write(at);
      advance(at, LaneNumbers() >= int32_t(i - at));
    }
    (cursors.End(b), ...);
  }
  return written;
}

// Advances the blocks that fill no vector.
template <class R, class Form, class... Coders>
__attribute__((noinline)) void StepStubs(const Job& job, const R& rule, const Streams& s,
                                         const Tile& tile, Quotients<R>& quotients,
                                         Coders&... coders) {
  for (int b = 0; b < tile.blocks; ++b) {
    if (tile.length(b) >= kLanes) continue;
    F32 m[] = {coders.GetStub(tile, b)...}, grad = {};
    rule.FromCoded(m, coders.StubCursor(b)...);
    const char* from = static_cast<const char*>(s.grad) + Form::kWidth * tile.offsets[b];
    __builtin_memcpy(&grad, from, Form::kWidth * tile.length(b));
    const Form form(job, {&grad, nullptr, nullptr, s.grad_scale, 0});
    quotients.Put(tile.offsets[b], rule.Advance(form.Gradient(0), m));  // Later blocks overwrite.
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
  Quotients<R> quotients;
  if (tile.has_stubs) StepStubs<R, Form>(job, shared, s, tile, quotients, coders...);
  int64_t i = kSpecializes && rule.usual && (coders.AllLinear(tile) && ...)
                  ? StepVectors<true>(rule, form, tile, ahead, quotients, coders.MakeCursor()...)
                  : StepVectors<false>(rule, form, tile, ahead, quotients, coders.MakeCursor()...);
  auto direction = [&](F32) QUANTOPT_INLINE_LAMBDA { return rule.Direction(quotients.Get(i)); };
  const int64_t size = tile.size();
  for (; i + kLanes <= size; i += kLanes) form.Write(i, {form.Result(i, 0, direction(F32{}))});
  if (i < size)
    WriteFew<Form>(job, s, i, size - i, [last = direction(F32{})](F32) { return last; });
}

}  // namespace
}  // namespace quantopt
