// Rules for exp and logit.
#pragma once

#include "core/singular.h"

namespace numguard {

struct Exp {
  static constexpr const char* kName = "exp";
  static constexpr int kInputs = 1;

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const V value = exponential(x[0]);
    const Mask<V> fits = value < V(options.range.limit);
    if (holds(fits, tally)) return {value, fits};
    blame(!fits, tally).when(!is_finite(x[0]), kNonfiniteInput).otherwise(kOverflow);
    return {select(fits, value, keep_if(x[0] == x[0], V(options.range.largest))), fits};
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O& options, Tally&) {
    const V value = exponential(x[0]);
    return {{g * value}, {value < V(options.range.limit)}};
  }
};

// As in torch, an `eps` first clamps the input, which is no event.
struct Logit {
  static constexpr const char* kName = "logit";
  static constexpr int kInputs = 1;

  template <class V, class O>
  NG_INLINE static V clamped(V x, const O& options) {
    if (options.eps == 0) return x;
    const V low(options.eps), high(1 - options.eps);
    return select(x < low, low, select(x > high, high, x));
  }

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const V p = clamped(x[0], options), plain = logarithm(p / (V(1) - p));
    const Mask<V> inside = p > V(0) && p < V(1);
    if (holds(inside, tally)) return {plain, inside};
    const V end = select(p > V(0), V(options.ceiling), V(options.extra));
    return outside_domain(p, select(inside, plain, end), inside, inside, options, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O& options, Tally&) {
    const V p = x[0];
    return {{g / (p * (V(1) - p))}, {p > V(0) && p < V(1) && clamped(p, options) == p}};
  }
};

}  // namespace numguard
