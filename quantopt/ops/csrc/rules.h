// The recurrences: the same maths as rules/*.py, with the scalars in the same order.
#pragma once

#include "codecs.h"
#include "simd.h"

namespace quantopt {
namespace {

// A direction before any root and division.
struct Quotient {
  F32 top, square = {};
};

// A rule is built from its scalars. Advance updates the moments, and Direction finishes what that
// returns. They are apart because together they are too long a chain for a core to overlap.
struct Rule {
  static constexpr bool usual = true;  // Whether Advance takes its shortest way with these scalars.
  static constexpr bool kDivides = false;

  QUANTOPT_INLINE F32 Direction(Quotient q) const { return q.top; }

  // Turns moments into what is stored as codes.
  static QUANTOPT_INLINE void ToCoded(F32*) {}

  // Undoes that. It also takes the cursor that each value came from.
  template <class... Cursors>
  QUANTOPT_INLINE void FromCoded(F32*, const Cursors&...) const {}
};

// A rule whose direction is top / (sqrt(square) * root_scale + root_shift).
struct Dividing : Rule {
  static constexpr bool kDivides = true;
  F32 root_scale, root_shift;

  Dividing(float scale, float shift) : root_scale(Splat(scale)), root_shift(Splat(shift)) {}

  QUANTOPT_INLINE F32 Direction(Quotient q) const {
    return q.top / Fma(Sqrt(q.square), root_scale, root_shift);
  }
};

struct Descent : Rule {
  static constexpr int kScalars = 0, kMoments = 0;

  explicit Descent(const float*) {}
  QUANTOPT_INLINE Quotient Advance(F32 g, F32*) const { return {g}; }
};

template <bool kSign, Kind kKind = Kind::kSign>
struct Lion : Rule {
  static constexpr int kScalars = 4, kMoments = 1;
  static constexpr Kind kKinds[1] = {kKind};
  F32 b1, gain1, b2, gain2;

  explicit Lion(const float* s)
      : b1(Splat(s[0])), gain1(Splat(s[1])), b2(Splat(s[2])), gain2(Splat(s[3])) {}

  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const {
    F32 blend = Fma(b1, m[0], gain1 * g);
    m[0] = Fma(b2, m[0], gain2 * g);
    if (!kSign) return {blend};
    // Any normal number times 2^126 is at least 1 in size. Zero and NaN pass through the clamp.
    return {Max(Splat(-1.0f), Min(Splat(1.0f), blend * 0x1p126f))};
  }
};

struct Average : Lion<false, Kind::kValue> {
  U32 counted;  // Zero for a gradient that has no share, whose NaN must not get in.

  explicit Average(const float* s) : Lion(s), counted(Splat(s[1] == 0 && s[3] == 0 ? 0u : ~0u)) {}

  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const {
    return Lion::Advance(F32(U32(g) & counted), m);
  }
};

template <bool kNesterov>
struct Momentum : Rule {
  static constexpr int kScalars = 2, kMoments = 1;
  static constexpr Kind kKinds[1] = {Kind::kValue};
  F32 decay, gain;

  explicit Momentum(const float* s) : decay(Splat(s[0])), gain(Splat(s[1])) {}

  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const {
    m[0] = Fma(decay, m[0], gain * g);
    return {kNesterov ? Fma(decay, m[0], g) : m[0]};
  }
};

QUANTOPT_INLINE F32 RoughSqrt(F32 v) { return F32((I32(v) >> 1) + 0x1FC00000); }

QUANTOPT_INLINE F32 ToRatio(F32 m, F32 v) {
  return F32(I32(m / RoughSqrt(v)) & (v < F32(Splat(kHugeBits))));
}

template <bool kBelief, bool kAmsgrad>
struct Adam : Dividing {
  static constexpr int kScalars = 11, kMoments = 2 + kAmsgrad;
  static constexpr Kind kKinds[3] = {kBelief ? Kind::kValue : Kind::kRatio, Kind::kSquare,
                                     Kind::kMaximum};
  F32 b1, gain1, b2, gain2, m_weight, g_weight, v_weight, eps_root, v_floor, max_weight;
  I32 uses_v;
  bool usual;  // With no g_weight or eps_root, the other weights fold into the root's two numbers.
  // The constants of AdaBelief's allow_for_rounding, multiplied out.
  F32 fastest, per_noise, least_left;

  explicit Adam(const float* s)
      : Dividing(1, s[8]),
        b1(Splat(s[0])),
        gain1(Splat(s[1])),
        b2(Splat(s[2])),
        gain2(Splat(s[3])),
        m_weight(Splat(s[4])),
        g_weight(Splat(s[5])),
        v_weight(Splat(s[6])),
        eps_root(Splat(s[7])),
        v_floor(Splat(s[9])),
        max_weight(Splat(s[10])),
        uses_v(v_weight != 0),
        usual(s[4] > 0 && s[5] == 0 && s[6] > 0 && s[7] == 0),
        fastest(gain2 * 6.0f),
        per_noise(gain2 * b1 * b1 / (1.0f - b1 * b1) * (-0.85f / 6)),
        least_left(Max(1.0f - gain2 * 3.0f, Splat(0.5f))) {
    if (usual) root_scale = Sqrt(v_weight) / m_weight, root_shift /= m_weight;
  }

  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const {
    m[0] = Fma(b1, m[0], gain1 * g);
    F32 surprise = kBelief ? g - m[0] : g;
    m[1] = Fma(b2, m[1], gain2 * (surprise * surprise));
    if constexpr (kBelief) m[1] += v_floor;
    // A NaN maximum always comes with a NaN v, and Max returns its second argument for NaN.
    if constexpr (kAmsgrad) m[2] = Max(m[2], max_weight * m[1]);
    if (__builtin_expect(usual, 1)) return {m[0], m[kMoments - 1]};
    F32 square = Fma(v_weight, F32(I32(m[kMoments - 1]) & uses_v), eps_root);
    return {Fma(m_weight, m[0], g_weight * g), square};
  }

  static QUANTOPT_INLINE void ToCoded(F32* m) { m[0] = ToRatio(m[0], m[1]); }

  template <class Mu, class Nu, class... Rest>
  QUANTOPT_INLINE void FromCoded(F32* m, const Mu& mu, const Nu& nu, const Rest&...) const {
    const F32 ratio = m[0], v = m[1];
    m[0] = ratio * RoughSqrt(v);
    if constexpr (kBelief) {
      const F32 own = mu.GapAt(ratio), jump = nu.GapAt(v);
      const F32 of_nu = jump * Min(jump / v, fastest);  // Min passes over the NaN of 0 / 0.
      const F32 noise = Fma(ratio * ratio * of_nu, Splat(0.25f), own * own * v);
      m[1] = Max(Fma(noise, per_noise, v), v * least_left);
    }
  }
};

struct Ademamix : Dividing {
  static constexpr int kScalars = 11, kMoments = 3;
  static constexpr Kind kKinds[3] = {Kind::kRatio, Kind::kRatio, Kind::kSquare};
  F32 b1, gain1, b2, gain2, b3, gain3, m1_weight, alpha, v_weight, eps_root;

  explicit Ademamix(const float* s)
      : Dividing(1, s[10]),
        b1(Splat(s[0])),
        gain1(Splat(s[1])),
        b2(Splat(s[2])),
        gain2(Splat(s[3])),
        b3(Splat(s[4])),
        gain3(Splat(s[5])),
        m1_weight(Splat(s[6])),
        alpha(Splat(s[7])),
        v_weight(Splat(s[8])),
        eps_root(Splat(s[9])) {}

  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const {
    m[0] = Fma(b1, m[0], gain1 * g);
    m[1] = Fma(b3, m[1], gain3 * g);
    m[2] = Fma(b2, m[2], gain2 * (g * g));
    return {Fma(m1_weight, m[0], alpha * m[1]), Fma(v_weight, m[2], eps_root)};
  }

  static QUANTOPT_INLINE void ToCoded(F32* m) {
    const F32 per_root = ToRatio(Splat(1.0f), m[2]);
    m[0] *= per_root, m[1] *= per_root;
  }

  template <class... Cursors>
  QUANTOPT_INLINE void FromCoded(F32* m, const Cursors&...) const {
    m[0] *= RoughSqrt(m[2]), m[1] *= RoughSqrt(m[2]);
  }
};

template <bool kAdagrad>
struct Rms : Dividing {
  static constexpr int kScalars = 6, kMoments = 1;
  static constexpr Kind kKinds[1] = {Kind::kSquare};
  F32 decay, gain, v_weight, eps_root;

  explicit Rms(const float* s)
      : Dividing(1, s[4]),
        decay(Splat(s[0])),
        gain(Splat(s[1])),
        v_weight(Splat(s[2])),
        eps_root(Splat(s[3])) {}

  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const {
    m[0] = Fma(decay, m[0], gain * (g * g));
    const F32 square = Fma(v_weight, m[0], eps_root);
    if (!kAdagrad) return {g, square};
    const I32 empty = m[0] == 0;  // Then the direction is zero over something that is not.
    return {F32(I32(g) & ~empty), square + F32(empty & I32(Splat(1.0f)))};
  }
};

template <Kind kKind>
struct StoreValues : Rule {
  static constexpr int kScalars = 0, kMoments = 1;
  static constexpr Kind kKinds[1] = {kKind};

  explicit StoreValues(const float*) {}
  QUANTOPT_INLINE Quotient Advance(F32 g, F32* m) const { return {m[0] = g}; }
};

// Every rule, under the name that its Python class gives it.
#define QUANTOPT_RULES(ENTRY)                     \
  ENTRY("descent", Descent)                       \
  ENTRY("lion", Lion<true>)                       \
  ENTRY("lion_blend", Lion<false>)                \
  ENTRY("momentum", Momentum<false>)              \
  ENTRY("nesterov", Momentum<true>)               \
  ENTRY("adam", Adam<false, false>)               \
  ENTRY("adam_belief", Adam<true, false>)         \
  ENTRY("adam_amsgrad", Adam<false, true>)        \
  ENTRY("adam_belief_amsgrad", Adam<true, true>)  \
  ENTRY("ademamix", Ademamix)                     \
  ENTRY("rms", Rms<false>)                        \
  ENTRY("adagrad", Rms<true>)                     \
  ENTRY("average", Average)                       \
  ENTRY("store_signed", StoreValues<Kind::kSign>) \
  ENTRY("store_positive", StoreValues<Kind::kSquare>)

}  // namespace
}  // namespace quantopt
