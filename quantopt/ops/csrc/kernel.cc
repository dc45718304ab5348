// The loop over a leaf's tiles, for each rule. Built once for each instruction set.
//
// Memory is crossed once. One pass over a tile decodes, steps and measures each block. Then the
// grids are chosen, and a second pass in the L1 cache encodes the moments.

#include "floats.h"
#include "job.h"
#include "master.h"
#include "moment.h"
#include "prefetch.h"
#include "rules.h"
#include "stepper.h"
#include "stochastic.h"
#include "streams.h"
#include "tiles.h"

namespace quantopt {
namespace {

constexpr int kSharedScalars = sizeof(SharedScalars) / sizeof(float);

// Not a multiple of 4096 bytes, so that loads from one array never wait on stores to another.
struct alignas(64) Scratch {
  float values[kScratchValues + 48];
};

// Turns a tile's directions into updates. `param` is null if nothing decays.
void ToUpdates(const SharedScalars& shared, const float* param, float* values, int count) {
  const F32 rate = Splat(-shared.rate), shrink = Splat(-shared.shrink);
  for (int i = 0; i < count; i += kLanes) {
    F32 update = rate * Load<F32>(values + i);
    if (param) update += shrink * LoadFirst(param + i, count - i);
    Store(values + i, update);
  }
}

// Turns a tile's new 16-bit parameters into their distances from the old ones.
void ToMoves(const Job& job, const Tile& tile, float* values, float* scratch) {
  const int count = tile.size();
  const float* old = Read(job.param, tile.start, count, scratch);
  for (int i = 0; i < count; i += kLanes) {
    const F32 now = Load<F32>(values + i), was = Load<F32>(old + i);
    Store(values + i, now == was ? F32{} : now - was);  // An infinite weight does not move.
  }
  if (job.result.type == Type::kFloat32)
    __builtin_memcpy(Target(job.result, tile.start, nullptr), values, 4 * count);
}

// Whether the loops compute new parameters, and not a direction.
bool InPlace(const Job& job) {
  return job.output == Output::kParameter || job.output == Output::kMove;
}

// Calls `step` with a tile's gradients and parameters as float32, and writes the output.
template <class Step>
QUANTOPT_INLINE void StepTile(const Job& job, const Tile& tile, Scratch* scratch, Step step) {
  const SharedScalars shared = Load<SharedScalars>(job.scalars);
  const int count = tile.size();
  float* room = scratch[InPlace(job) ? 1 : 2].values;
  const float* grad = Read(job.grad, tile.start, count, scratch[0].values);
  const float* param = job.param.in ? Read(job.param, tile.start, count, room) : nullptr;
  float grad_scale = shared.grad_scale;
  if (shared.l2 != 0 && param) {
    float* decayed = scratch[0].values;
    for (int i = 0; i < count; ++i) decayed[i] = grad_scale * grad[i] + shared.l2 * param[i];
    grad = decayed, grad_scale = 1;
  }
  const Type rounded = InPlace(job) ? job.param.type : job.result.type;
  const bool master = job.correction.in, bfloat16 = rounded == Type::kBfloat16;
  const bool moves = job.output == Output::kMove;
  if (master) {
    const auto join = bfloat16 ? JoinWeights<Type::kBfloat16> : JoinWeights<Type::kFloat16>;
    join(room, job.correction.in + tile.start, count);
  }
  float* out = scratch[1].values;
  if (job.result.out && !moves) out = Target(job.result, tile.start, out);
  step(Streams{grad, param, out, grad_scale, tile.start});
  if (job.output == Output::kNothing) return;
  if (job.output == Output::kUpdate)
    ToUpdates(shared, shared.shrink != 0 ? param : nullptr, out, count);
  const Key key = InPlace(job) ? Key{tile.start, Phase(job), grad, grad_scale, count}
                               : Key{tile.start, Phase(job), out, 1, count};
  if (master) {
    const auto split = bfloat16 ? SplitWeights<Type::kBfloat16> : SplitWeights<Type::kFloat16>;
    split(out, job.correction.out + tile.start, key);
  } else if (job.stride && bfloat16) {
    RoundStochastically<Type::kBfloat16>(out, key);
  } else if (job.stride && rounded == Type::kFloat16) {
    RoundStochastically<Type::kFloat16>(out, key);
  }
  if (moves) ToMoves(job, tile, out, scratch[2].values);
  Commit(job.result, tile.start, count, out);
}

template <class R>
void StepFloats(const Job& job, int64_t first, int64_t last) {
  FlushDenormals flush;
  Scratch scratch[3 + kMaxMoments];
  const R rule(job.scalars + kSharedScalars);
  const auto step = InPlace(job) ? StepFloatMoments<R, Weights> : StepFloatMoments<R, Directions>;
  for (Tile tile(job, first); tile.Advance(job, last);) {
    FloatMoments moments = {};
    for (int k = 0; k < R::kMoments; ++k) {
      moments.old[k] = Read(job.moments[k], tile.start, tile.size(), scratch[3 + k].values);
      moments.next[k] = Target(job.moments[k], tile.start, scratch[3 + k].values);
    }
    StepTile(job, tile, scratch, [&](Streams s) { step(job, rule, s, moments, tile.size()); });
    for (int k = 0; k < R::kMoments; ++k)
      Commit(job.moments[k], tile.start, tile.size(), moments.next[k]);
  }
}

// A direction in memory of its own is only written, so storing it past the cache spares reading
// that memory first.
bool BypassesCache(const Job& job) {
  return job.output == Output::kDirection && job.large && job.result.type == Type::kFloat32 &&
         job.result.out != job.grad.in && job.segment % kLanes == 0 && job.block % kLanes == 0 &&
         uintptr_t(job.result.out) % sizeof(F32) == 0;
}

template <class R, class... Coders>
void StepCodedTiles(const Job& job, int64_t first, int64_t last, Coders&... coders) {
  Scratch scratch[3];
  const bool bypass = BypassesCache(job), bfloat16 = Bfloat16Weights::Takes(job);
  const auto step =
      InPlace(job) ? StepBlocks<R, Weights, Coders...> : StepBlocks<R, Directions, Coders...>;
  const float grad_scale = Load<SharedScalars>(job.scalars).grad_scale;
  const R rule(job.scalars + kSharedScalars);
  for (Tile tile(job, first); tile.Advance(job, last);) {
    Prefetcher ahead = Prefetcher::ForStepping(job, tile, !bypass);
    (coders.Open(tile), ...);
    if (kSpecializes && bfloat16) {
      const int64_t at = 2 * tile.start;
      const Streams s = {job.grad.in + at, job.param.in + at, job.result.out + at, grad_scale,
                         tile.start};
      StepBlocks<R, Bfloat16Weights>(job, rule, s, tile, ahead, coders...);
    } else {
      StepTile(job, tile, scratch, [&](Streams s) {
        s.bypass = bypass;
        step(job, rule, s, tile, ahead, coders...);
      });
    }
    ahead = Prefetcher::ForEncoding(job, tile, !bypass, R::kMoments);
    (coders.ChooseGrids(tile), ...);
    (coders.Encode(tile, ahead), ...);
  }
  if (bypass) FinishStoresPastCache();
}

// Builds a coder for each of the rule's moments, one call deeper each time, then runs the loop.
template <class R, class... Coders>
void StepCodes(const Job& job, int64_t first, int64_t last, Coders&... coders) {
  constexpr int kBuilt = sizeof...(Coders);
  if constexpr (kBuilt < R::kMoments) {
    CodedMoment<R::kKinds[kBuilt]> coder(job, kBuilt);
    StepCodes<R>(job, first, last, coders..., coder);
  } else if constexpr (kBuilt > 0) {
    FlushDenormals flush;
    StepCodedTiles<R>(job, first, last, coders...);
  }
}

}  // namespace

#define QUANTOPT_ENTRY(name, ...)                                               \
  {name, __VA_ARGS__::kScalars, __VA_ARGS__::kMoments, StepFloats<__VA_ARGS__>, \
   StepCodes<__VA_ARGS__>},

extern const RuleEntry QUANTOPT_TABLE[] = {QUANTOPT_RULES(QUANTOPT_ENTRY){}};

}  // namespace quantopt
