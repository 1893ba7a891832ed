// The vocabulary of the rules. A rule is written once over a number type V: a float or a double,
// which this file serves, a SIMD pack (cpu/isa/pack.h), or what a GPU thread holds (cuda/lanes.h).
#pragma once

#include <math.h>

#include "core/dtype.h"
#include "core/ledger.h"

namespace numguard {

template <class V>
struct LaneTraits {
  using Scalar = typename V::Scalar;
  using Mask = typename V::Mask;
};
template <>
struct LaneTraits<float> {
  using Scalar = float;
  using Mask = bool;
};
template <>
struct LaneTraits<double> {
  using Scalar = double;
  using Mask = bool;
};

template <class V>
using Scalar = typename LaneTraits<V>::Scalar;
template <class V>
using Mask = typename LaneTraits<V>::Mask;

template <class C>
constexpr C kEpsilon = sizeof(C) == 4 ? 0x1p-23 : 0x1p-52;

NG_INLINE bool all(bool mask) { return mask; }
NG_INLINE bool any(bool mask) { return mask; }

#define NG_SCALAR_FUNCTIONS(T, suffix)                                               \
  NG_INLINE T select(bool mask, T yes, T no) { return mask ? yes : no; }             \
  NG_INLINE T magnitude(T x) { return ::fabs##suffix(x); }                           \
  NG_INLINE T with_sign(T x, T from) { return ::copysign##suffix(x, from); }         \
  NG_INLINE T round_down(T x) { return ::floor##suffix(x); }                         \
  NG_INLINE T round_to_even(T x) { return ::rint##suffix(x); }                       \
  NG_INLINE T maximum(T a, T b) { return ::fmax##suffix(a, b); }                     \
  NG_INLINE T multiply_add(T a, T b, T c) { return ::fma##suffix(a, b, c); }         \
  NG_INLINE T exponential(T x) { return ::exp##suffix(x); }                          \
  NG_INLINE T square_root(T x) { return ::sqrt##suffix(x); }                         \
  NG_INLINE T logarithm(T x) { return ::log##suffix(x); }                            \
  /* Unlike torch, libm gives NaN for these two beside a signalling NaN. */          \
  NG_INLINE T power(T x, T y) { return y == 0 || x == 1 ? 1 : ::pow##suffix(x, y); } \
  NG_INLINE T arc_sine(T x) { return ::asin##suffix(x); }                            \
  NG_INLINE T arc_cosine(T x) { return ::acos##suffix(x); }                          \
  NG_INLINE T arc_tangent(T y, T x) { return ::atan2##suffix(y, x); }
NG_SCALAR_FUNCTIONS(float, f)
NG_SCALAR_FUNCTIONS(double, )
#undef NG_SCALAR_FUNCTIONS

template <class V>
NG_INLINE Mask<V> is_finite(V x) {
  return magnitude(x) < V(static_cast<Scalar<V>>(kInfinity));
}

template <class V>
NG_INLINE V keep_if(Mask<V> mask, V x) {
  return select(mask, x, V(0));
}

// How a rule asks whether it may stay on its fast path. A tally may overload this to say yes
// always, and note the answer for later.
template <class M, class Tally>
NG_INLINE bool holds(M mask, Tally&) {
  return NG_LIKELY(all(mask));
}

// Gives each bad element the first reason that applies to it.
template <class M, class Tally>
struct Blame {
  M unexplained;
  Tally& tally;

  NG_INLINE Blame& when(M applies, Reason reason) {
    tally.add(reason, unexplained && applies);
    unexplained = unexplained && !applies;
    return *this;
  }
  NG_INLINE void otherwise(Reason reason) { tally.add(reason, unexplained); }
};

template <class M, class Tally>
NG_INLINE Blame<M, Tally> blame(M bad, Tally& tally) {
  return {bad, tally};
}

// Keeps a gradient finite wherever the incoming one was. A NaN there is 0 * inf or inf - inf.
template <class V, class Tally>
NG_INLINE V saturate(V gradient, Mask<V> incoming_finite, const Range<Scalar<V>>& range,
                     Tally& tally) {
  const Mask<V> fits = magnitude(gradient) < V(range.limit);
  if (holds(fits, tally)) return gradient;
  const Mask<V> repair = !fits && incoming_finite, is_number = gradient == gradient;
  const bool overflow_passes = range.largest_gradient > range.largest;
  tally.add(kSaturatedGradient, overflow_passes ? repair && !is_number : repair);
  return select(repair, keep_if(is_number, with_sign(V(range.largest_gradient), gradient)),
                gradient);
}

}  // namespace numguard
