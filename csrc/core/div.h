#pragma once

#include "core/elementwise.h"

namespace numguard {

template <class V>
struct Divisor {
  V b;
  NG_INLINE V into(V a) const { return a / b; }
};

// For several divisions by one number. A tally may overload this, as it may `holds`.
template <class V, class Tally>
NG_INLINE Divisor<V> divisor(V b, Tally&) {
  return {b};
}

struct Div {
  static constexpr const char* kName = "div";
  static constexpr int kInputs = 2;

  // On CUDA torch multiplies by the reciprocal of a Python number, and so must we to match it.
  template <class V, class By, class O>
  NG_INLINE static V divided(V a, const By& by, const O& options) {
    return options.extra != 0 ? a * V(options.extra) : by.into(a);
  }

  template <class V, class By, class O>
  NG_INLINE static Outcome<V> quotient(V a, const By& by, const O& options) {
    const V value = divided(a, by, options);
    return {value, magnitude(by.b) > V(options.eps) && magnitude(value) < V(options.range.limit)};
  }

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const Outcome<V> plain = quotient(x[0], Divisor<V>{x[1]}, options);
    if (holds(plain.genuine, tally)) return plain;
    blame(!plain.genuine, tally)
        .when(!(is_finite(x[0]) && is_finite(x[1])), kNonfiniteInput)
        .when(magnitude(x[1]) <= V(options.eps), kZeroDenominator)
        .otherwise(kOverflow);
    const V other = replacement(plain.value, magnitude(x[1]) > V(options.eps), options);
    return {select(plain.genuine, plain.value, other), plain.genuine};
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O& options, Tally& tally) {
    const auto by = divisor(x[1], tally);
    const Outcome<V> plain = quotient(x[0], by, options);
    V by_b = -g * by.into(plain.value);
    // The inner quotient can overflow where the product would not.
    if (!holds(is_finite(by_b), tally))
      by_b = select(is_finite(by_b), by_b, -g * plain.value / x[1]);
    return {{divided(g, by, options), by_b}, {plain.genuine, plain.genuine}};
  }
};

}  // namespace numguard
