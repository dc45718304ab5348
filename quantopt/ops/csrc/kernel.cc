// The loop over a leaf's tiles, for each rule. Built once for each instruction set.
//
// Memory is crossed once. A tile of coded state takes two passes in the L1 cache: the first
// decodes, steps and measures each block, and the second encodes it on the grid that its measures
// call for.

#include "floats.h"
#include "job.h"
#include "master.h"
#include "moment.h"
#include "rules.h"
#include "stepper.h"
#include "stochastic.h"
#include "tiles.h"

namespace quantopt {
namespace {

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

// Reads a tile's gradients and parameters into `s`, calls `step`, and writes the output.
template <class Step>
QUANTOPT_INLINE void StepTile(const Job& job, const Tile& tile, Streams& s, Scratch* scratch,
                              Step step) {
  const SharedScalars shared = Load<SharedScalars>(job.scalars);
  const int count = tile.size();
  float *grad = scratch[0].values, *out = scratch[1].values;
  s.grad = Read(job.grad, tile.start, count, grad);
  float* param = InPlace(job) ? out : scratch[2].values;
  s.param = job.param.in ? Read(job.param, tile.start, count, param) : nullptr;
  if (shared.l2 != 0 && s.param) {
    for (int i = 0; i < count; ++i)
      grad[i] = shared.grad_scale * s.grad[i] + shared.l2 * s.param[i];
    s.grad = grad;
  } else if (shared.grad_scale != 1) {
    for (int i = 0; i < count; ++i) grad[i] = shared.grad_scale * s.grad[i];
    s.grad = grad;
  }
  const Type rounded = InPlace(job) ? job.param.type : job.result.type;
  const bool master = job.correction.in, bfloat16 = rounded == Type::kBfloat16;
  const bool moves = job.output == Output::kMove;
  if (master) {
    const auto join = bfloat16 ? JoinWeights<Type::kBfloat16> : JoinWeights<Type::kFloat16>;
    join(param, job.correction.in + tile.start, count);
  }
  s.out = job.result.out && !moves ? Target(job.result, tile.start, out) : out;
  step();
  if (job.output == Output::kNothing) return;
  if (job.output == Output::kUpdate)
    ToUpdates(shared, shared.shrink != 0 ? s.param : nullptr, s.out, count);
  const uint32_t phase = job.count * job.stride;
  if (master) {
    const auto split = bfloat16 ? SplitWeights<Type::kBfloat16> : SplitWeights<Type::kFloat16>;
    split(s.out, job.correction.out + tile.start, tile.start + job.seed, count, phase);
  } else if (job.stride && bfloat16) {
    RoundStochastically<Type::kBfloat16>(s.out, tile.start + job.seed, count, phase);
  } else if (job.stride && rounded == Type::kFloat16) {
    RoundStochastically<Type::kFloat16>(s.out, tile.start + job.seed, count, phase);
  }
  if (moves) ToMoves(job, tile, s.out, scratch[2].values);
  Commit(job.result, tile.start, count, s.out);
}

template <class R>
void StepFloats(const Job& job, int64_t first, int64_t last) {
  FlushDenormals flush;
  Scratch scratch[3 + kMaxMoments];
  for (Tile tile(job, first); tile.Advance(job, last);) {
    Streams s = {};
    for (int k = 0; k < R::kMoments; ++k) {
      s.old[k] = Read(job.moments[k], tile.start, tile.size(), scratch[3 + k].values);
      s.next[k] = Target(job.moments[k], tile.start, scratch[3 + k].values);
    }
    StepTile(job, tile, s, scratch, [&] { StepValues<R, false>(job, s, tile.size()); });
    for (int k = 0; k < R::kMoments; ++k)
      Commit(job.moments[k], tile.start, tile.size(), s.next[k]);
  }
}

// A direction in memory of its own is only written, so storing it past the cache spares reading
// that memory first.
bool BypassesCache(const Job& job) {
  return job.output == Output::kDirection && job.large && job.result.type == Type::kFloat32 &&
         job.result.out != job.grad.in && FillsVectors(job) &&
         uintptr_t(job.result.out) % sizeof(F32) == 0;
}

template <class R, class... Coders>
void StepCodedTiles(const Job& job, int64_t first, int64_t last, Coders&... coders) {
  Scratch scratch[3];
  const bool bypass = BypassesCache(job), has_tails = !FillsVectors(job);
  const auto step_blocks =
      InPlace(job) ? StepBlocks<R, true, Coders...> : StepBlocks<R, false, Coders...>;
  const Array& other = job.param.in ? job.param : job.result;
  const bool fetches_result = !bypass && job.result.out != job.grad.in;
  const char* other_memory = job.param.in ? other.in : fetches_result ? other.out : nullptr;
  for (Tile tile(job, first); tile.Advance(job, last);) {
    // The first pass is the longer. It fetches the gradients and half of the other array, and the
    // moments share the rest while they are encoded.
    const Prefetcher grads(job.grad.in, Width(job.grad.type), tile.start, kRun / 2);
    const Prefetcher first_half(other_memory, Width(other.type), tile.start, kRun / 2);
    (coders.Open(tile), ...);
    Streams s = {};
    StepTile(job, tile, s, scratch, [&] {
      step_blocks(job.scalars, s, tile, bypass, grads, first_half, coders...);
      if (has_tails) StepTails<R>(job, s, tile, coders...);
    });
    (coders.ChooseGrids(tile), ...);
    constexpr int kShare = (kRun / 2 + R::kMoments - 1) / R::kMoments;
    Prefetcher second_half(other_memory, Width(other.type), tile.start + tile.size() / 2, kShare);
    ((second_half = coders.Encode(tile, second_half)), ...);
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
