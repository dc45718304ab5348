// The one loop: decode a tile, apply a rule, encode it. Built once for each instruction set.
//
// Memory is crossed once. The stages are separate loops over a tile in the L1 cache, which keeps
// their chains of dependent instructions short and keeps rules and codecs apart.

#include "floats.h"
#include "job.h"
#include "rules.h"
#include "stochastic.h"
#include "tiles.h"

namespace quantopt {
namespace {

// A tile's float32 values. `out` takes the new parameters or the direction.
struct Streams {
  const float *grad, *param, *old[kMaxMoments];
  float *out, *next[kMaxMoments];
};

// Not a multiple of 4096 bytes, so that loads from one array never wait on stores to another.
struct alignas(64) Scratch {
  float values[kScratchValues + 48];
};

template <class R, bool kCoded, bool kInPlace>
__attribute__((noinline)) void StepVectors(const float* scalars, const Streams& streams,
                                           int count) {
  const Common common = Load<Common>(scalars);
  const F32 rate = Splat(-common.rate), shrink = Splat(-common.shrink);
  const R rule(scalars + sizeof(Common) / sizeof(float));
  const Streams s = streams;
  for (int i = 0; i < count; i += kLanes) {
    F32 m[kMaxMoments];
    for (int k = 0; k < R::kMoments; ++k) m[k] = Load<F32>(s.old[k] + i);
    if (kCoded) R::FromCoded(m);
    F32 out = rule.Step(Load<F32>(s.grad + i), m);
    if (kCoded) R::ToCoded(m);
    if (kInPlace) {
      F32 p = Load<F32>(s.param + i);
      out = p + Fma(rate, out, shrink * p);
    }
    for (int k = 0; k < R::kMoments; ++k) Store(s.next[k] + i, m[k]);
    Store(s.out + i, out);
  }
}

// A last partial vector takes the same code through padded copies, so it gives the same bits.
template <class R, bool kCoded>
void StepValues(const Job& job, const Streams& s, int count) {
  auto step = job.in_place ? StepVectors<R, kCoded, true> : StepVectors<R, kCoded, false>;
  int whole = count / kLanes * kLanes, bytes = 4 * (count - whole);
  step(job.scalars, s, whole);
  if (bytes == 0) return;
  float grad[kLanes] = {}, out[kLanes] = {}, m[kMaxMoments][kLanes] = {};
  __builtin_memcpy(grad, s.grad + whole, bytes);
  if (job.in_place) __builtin_memcpy(out, s.param + whole, bytes);
  for (int k = 0; k < R::kMoments; ++k) __builtin_memcpy(m[k], s.old[k] + whole, bytes);
  step(job.scalars, {grad, out, {m[0], m[1], m[2]}, out, {m[0], m[1], m[2]}}, kLanes);
  __builtin_memcpy(s.out + whole, out, bytes);
  for (int k = 0; k < R::kMoments; ++k) __builtin_memcpy(s.next[k] + whole, m[k], bytes);
}

// Reads a tile's gradients and parameters, steps them with the moments in `s`, and writes the
// output.
template <class R, bool kCoded>
void StepTile(const Job& job, const Tile& tile, Streams s, Scratch* scratch) {
  const Common common = Load<Common>(job.scalars);
  const int count = tile.size();
  float *grad = scratch[0].values, *out = scratch[1].values;
  s.grad = Read(job.grad, tile.start, count, grad);
  s.param = job.param.in ? Read(job.param, tile.start, count, out) : nullptr;
  if (common.l2 != 0 && s.param) {
    for (int i = 0; i < count; ++i)
      grad[i] = common.grad_scale * s.grad[i] + common.l2 * s.param[i];
    s.grad = grad;
  } else if (common.grad_scale != 1) {
    for (int i = 0; i < count; ++i) grad[i] = common.grad_scale * s.grad[i];
    s.grad = grad;
  }
  const Array& output = job.in_place ? job.param : job.direction;
  s.out = Target(output, tile.start, out);
  StepValues<R, kCoded>(job, s, count);
  if (job.stochastic && output.type == Type::kBfloat16) {
    RoundStochastically<Type::kBfloat16>(s.out, tile.start, count, job.count);
  } else if (job.stochastic && output.type == Type::kFloat16) {
    RoundStochastically<Type::kFloat16>(s.out, tile.start, count, job.count);
  }
  Commit(output, tile.start, count, s.out);
}

template <class R>
void StepFloats(const Job& job, int64_t first, int64_t last) {
  FlushDenormals flush;
  Scratch scratch[2 + kMaxMoments];
  for (Tile tile(job, first); tile.Advance(job, last);) {
    Streams s = {};
    for (int k = 0; k < R::kMoments; ++k) {
      s.old[k] = Read(job.moments[k], tile.start, tile.size(), scratch[2 + k].values);
      s.next[k] = Target(job.moments[k], tile.start, scratch[2 + k].values);
    }
    StepTile<R, false>(job, tile, s, scratch);
    for (int k = 0; k < R::kMoments; ++k)
      Commit(job.moments[k], tile.start, tile.size(), s.next[k]);
  }
}

// Builds a coder for each of the rule's moments, then runs the loop with them.
template <class R, class... Coders>
void StepCodesWith(const Job& job, int64_t first, int64_t last, Coders&... coders) {
  constexpr int kBuilt = sizeof...(Coders);
  if constexpr (kBuilt < R::kMoments) {
    CodedMoment<R::kKinds[kBuilt]> coder(job, kBuilt);
    StepCodesWith<R>(job, first, last, coders..., coder);
  } else {
    Scratch scratch[2 + kMaxMoments];
    Streams s = {};
    for (int k = 0; k < R::kMoments; ++k) s.old[k] = s.next[k] = scratch[2 + k].values;
    const Array& other = job.param.in ? job.param : job.direction;
    for (Tile tile(job, first); tile.Advance(job, last);) {
      Prefetcher grads(job.grad.in, Width(job.grad.type), tile.start);
      Prefetcher others(other.in ? other.in : other.out, Width(other.type), tile.start);
      int k = 0;
      ((coders.DecodeTile(tile, s.next[k], R::kMoments == 1 ? grads : Prefetcher()), ++k), ...);
      StepTile<R, true>(job, tile, s, scratch);
      k = 0;
      ((coders.EncodeTile(tile, s.next[k],
                          k == 0   ? others
                          : k == 1 ? grads
                                   : Prefetcher()),
        ++k),
       ...);
    }
  }
}

template <class R>
void StepCodes(const Job& job, int64_t first, int64_t last) {
  FlushDenormals flush;
  if constexpr (R::kMoments > 0) StepCodesWith<R>(job, first, last);
}

}  // namespace

#define QUANTOPT_ENTRY(name, ...)                                               \
  {name, __VA_ARGS__::kScalars, __VA_ARGS__::kMoments, StepFloats<__VA_ARGS__>, \
   StepCodes<__VA_ARGS__>},

extern const RuleEntry QUANTOPT_TABLE[] = {QUANTOPT_RULES(QUANTOPT_ENTRY){}};

}  // namespace quantopt
