// How the innermost loops read gradients and write their output, for each form that it takes.
#pragma once

#include "job.h"
#include "simd.h"
#include "stochastic.h"

namespace quantopt {
namespace {

// A tile's gradients, parameters and output. They are float32, unless Bfloat16Weights takes them.
struct Streams {
  const void *grad, *param;
  void* out;
  float grad_scale;
  int64_t start;        // Of the tile in its leaf.
  bool bypass = false;  // `out` and every block are aligned to vectors, and go past the cache.
};

// Each form has three methods. Gradient returns the gradient at `i` as the rule sees it. Result
// turns a direction into the output, `vector` vectors after `i`. Write stores results in a row.

struct Directions {
  static constexpr int kWidth = 4;
  static constexpr bool kInPlace = false;
  const float* grad;
  float* out;
  const F32 grad_scale;
  const bool bypass;

  QUANTOPT_INLINE Directions(const Job&, const Streams& s)
      : grad(static_cast<const float*>(s.grad)),
        out(static_cast<float*>(s.out)),
        grad_scale(Splat(s.grad_scale)),
        bypass(s.bypass) {}

  QUANTOPT_INLINE F32 Gradient(int64_t i) const { return grad_scale * Load<F32>(grad + i); }

  QUANTOPT_INLINE F32 Result(int64_t, int, F32 direction) const { return direction; }

  template <int kCount>
  QUANTOPT_INLINE void Write(int64_t i, const F32 (&results)[kCount]) const {
    if (bypass) {
      for (int v = 0; v < kCount; ++v) StorePastCache(out + i + v * kLanes, results[v]);
    } else {
      for (int v = 0; v < kCount; ++v) Store(out + i + v * kLanes, results[v]);
    }
  }
};

// Moves a weight along its direction, and decays it.
struct Descend {
  const F32 rate, shrink;
  const I32 decays;  // Keeps an infinite parameter out of a product with zero.

  QUANTOPT_INLINE explicit Descend(const Job& job)
      : rate(Splat(-Load<SharedScalars>(job.scalars).rate)),
        shrink(Splat(-Load<SharedScalars>(job.scalars).shrink)),
        decays(shrink != 0) {}

  QUANTOPT_INLINE F32 operator()(F32 p, F32 direction) const {
    return p + Fma(rate, direction, shrink * F32(I32(p) & decays));
  }
};

struct Weights : Directions {
  static constexpr bool kInPlace = true;
  const float* param;
  const Descend descend;

  QUANTOPT_INLINE Weights(const Job& job, const Streams& s)
      : Directions(job, s), param(static_cast<const float*>(s.param)), descend(job) {}

  QUANTOPT_INLINE F32 Result(int64_t i, int vector, F32 direction) const {
    return descend(Load<F32>(param + i + vector * kLanes), direction);
  }

  template <int kCount>
  QUANTOPT_INLINE void Write(int64_t i, const F32 (&results)[kCount]) const {
    for (int v = 0; v < kCount; ++v) Store(out + i + v * kLanes, results[v]);
  }
};

// Widens bfloat16 gradients and weights, and rounds the new weights stochastically, in registers.
struct Bfloat16Weights {
  static constexpr int kWidth = 2;
  static constexpr bool kInPlace = true;
  const uint16_t *grad, *param;
  uint16_t* out;
  const F32 grad_scale;
  const Descend descend;
  const int64_t start;
  const uint32_t phase;

  QUANTOPT_INLINE Bfloat16Weights(const Job& job, const Streams& s)
      : grad(static_cast<const uint16_t*>(s.grad)),
        param(static_cast<const uint16_t*>(s.param)),
        out(static_cast<uint16_t*>(s.out)),
        grad_scale(Splat(s.grad_scale)),
        descend(job),
        start(s.start),
        phase(Phase(job)) {}

  static bool Takes(const Job& job) {
    return job.output == Output::kParameter && job.param.type == Type::kBfloat16 &&
           job.grad.type == Type::kBfloat16 && job.stride && !job.correction.in &&
           Load<SharedScalars>(job.scalars).l2 == 0;
  }

  QUANTOPT_INLINE F32 Gradient(int64_t i) const { return grad_scale * LoadBf16(grad + i); }

  // The new weight is the result's high half.
  QUANTOPT_INLINE F32 Result(int64_t i, int vector, F32 direction) const {
    const F32 x = descend(LoadBf16(param + i + vector * kLanes), direction);
    const F32 salt = Gradient(i + vector * kLanes);
    return F32(WithNoise(x, RandomBits(16, start + i, phase, salt, vector)));
  }

  template <int kCount>
  QUANTOPT_INLINE void Write(int64_t i, const F32 (&results)[kCount]) const {
    if constexpr (kCount == 1) StoreU16(out + i, U32(results[0]) >> 16);
    for (int v = 0; v + 1 < kCount; v += 2)
      Store(out + i + v * kLanes, HighHalves(U32(results[v]), U32(results[v + 1])));
  }
};

}  // namespace
}  // namespace quantopt
