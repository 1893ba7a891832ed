// Rules for sqrt, log, acos, asin, pow and atan2.
#pragma once

#include "core/elementwise.h"

namespace numguard {

// The slow path of a unary rule. `edge` marks right values that have no derivative.
template <class V, class O, class Tally>
NG_INLINE Outcome<V> outside_domain(V x, V value, Mask<V> inside, Mask<V> edge, const O& options,
                                    Tally& tally) {
  const Mask<V> genuine = inside || edge;
  blame(options.wanted ? !inside : !genuine, tally)
      .when(!is_finite(x), kNonfiniteInput)
      .otherwise(kDomain);
  return {keep_if(is_finite(x), value), genuine};
}

template <class V>
NG_INLINE Mask<V> is_positive_finite(V x) {
  return x > V(0) && x < V(static_cast<Scalar<V>>(kInfinity));
}

struct Sqrt {
  static constexpr const char* kName = "sqrt";
  static constexpr int kInputs = 1;

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const Mask<V> inside = is_positive_finite(x[0]);
    const V root = square_root(x[0]);
    if (holds(inside, tally)) return {root, inside};
    return outside_domain(x[0], keep_if(inside, root), inside, x[0] == V(0), options, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O&, Tally&) {
    return {{g / (V(2) * square_root(x[0]))}, {is_positive_finite(x[0])}};
  }
};

struct Log {
  static constexpr const char* kName = "log";
  static constexpr int kInputs = 1;

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const Mask<V> inside = is_positive_finite(x[0]);
    const V plain = logarithm(x[0]);
    if (holds(inside, tally)) return {plain, inside};
    const V value = select(inside, plain, V(options.extra));
    return outside_domain(x[0], value, inside, inside, options, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O&, Tally&) {
    return {{g / x[0]}, {is_positive_finite(x[0])}};
  }
};

template <bool kCosine>
struct InverseSine {
  static constexpr const char* kName = kCosine ? "acos" : "asin";
  static constexpr int kInputs = 1;

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    using C = Scalar<V>;
    const Mask<V> inside = magnitude(x[0]) < V(1);
    const V plain = kCosine ? arc_cosine(x[0]) : arc_sine(x[0]);
    if (holds(inside, tally)) return {plain, inside};
    const V end = kCosine ? keep_if(x[0] < V(0), V(C(M_PI))) : with_sign(V(C(M_PI_2)), x[0]);
    const Mask<V> edge = magnitude(x[0]) == V(1);
    return outside_domain(x[0], select(inside, plain, end), inside, edge, options, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O&, Tally&) {
    const V slope = g / square_root((V(1) - x[0]) * (V(1) + x[0]));
    return {{kCosine ? -slope : slope}, {magnitude(x[0]) < V(1)}};
  }
};

struct FullPower {
  template <class V>
  NG_INLINE static V of(V x, V y) {
    return power(x, y);
  }
};

// A GPU has a cheaper `Power` for 16-bit results.
template <class Power>
struct PowBy {
  static constexpr const char* kName = "pow";
  static constexpr int kInputs = 2;

  // The exponents that torch, too, computes without `pow`. `constant` is NaN for a tensor.
  template <class V, class C>
  NG_INLINE static V raised(V x, V y, C constant) {
    if (constant == 2) return x * x;
    if (constant == C(0.5)) return square_root(x);
    if (constant == 3) return x * x * x;
    if (constant == 1) return x;
    if (constant == -1) return V(1) / x;
    if (constant == -2) return V(1) / (x * x);
    if (constant == C(-0.5)) return V(1) / square_root(x);
    return Power::of(x, y);
  }

  template <class V>
  NG_INLINE static Mask<V> base_has_no_slope(V x, V y) {
    return x == V(0) && y > V(0) && y < V(1);
  }

  template <class V>
  NG_INLINE static Mask<V> exponent_has_no_slope(V x, V y) {
    return x < V(0) || (x == V(0) && y == V(0));
  }

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const V value = raised(x[0], x[1], options.extra);
    const Mask<V> genuine = magnitude(value) < V(options.range.limit);
    Mask<V> event = !genuine;
    if (options.wanted & 1) event = event || base_has_no_slope(x[0], x[1]);
    if (options.wanted & 2) event = event || exponent_has_no_slope(x[0], x[1]);
    if (holds(!event, tally)) return {value, genuine};
    blame(event, tally)
        .when(!(is_finite(x[0]) && is_finite(x[1])), kNonfiniteInput)
        .when(genuine || !(value == value), kDomain)
        .when(x[0] == V(0), kZeroDenominator)
        .otherwise(kOverflow);
    return {select(genuine, value, replacement(value, !(x[0] == V(0)), options)), genuine};
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O& options, Tally& tally) {
    const V value = raised(x[0], x[1], options.extra);
    const Mask<V> valid =
        magnitude(value) < V(options.range.limit) && is_finite(x[0]) && is_finite(x[1]);
    Partials<V> partials{
        {V(0), V(0)},
        {valid && !base_has_no_slope(x[0], x[1]), valid && !exponent_has_no_slope(x[0], x[1])}};
    if (options.wanted & 1) {
      const V slope = x[1] * raised(x[0], x[1] - V(1), options.extra - 1);
      V by_base = g * keep_if(!(x[1] == V(0)), slope);
      // The power inside the slope can overflow where the product would not.
      if (!holds(is_finite(by_base), tally))
        by_base = select(is_finite(by_base) || x[0] == V(0), by_base, g * x[1] * value / x[0]);
      partials.gradient[0] = by_base;
    }
    if (options.wanted & 2)
      partials.gradient[1] = g * keep_if(x[0] > V(0), value * logarithm(x[0]));
    return partials;
  }
};

struct Pow : PowBy<FullPower> {};

// The inputs are y, then x.
struct Atan2 {
  static constexpr const char* kName = "atan2";
  static constexpr int kInputs = 2;

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const V angle = arc_tangent(x[0], x[1]);
    const Mask<V> smooth = magnitude(x[0]) + magnitude(x[1]) > V(0);
    if (holds(smooth, tally)) return {angle, smooth};
    const Mask<V> origin = x[0] == V(0) && x[1] == V(0);
    // With x = -0 the plain op gives pi, so there the value changes too.
    const Mask<V> genuine = smooth || (origin && with_sign(V(1), x[1]) > V(0));
    blame(options.wanted ? !smooth : !genuine, tally)
        .when(origin, kDomain)
        .otherwise(kNonfiniteInput);
    return {keep_if(smooth, angle), genuine};
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V g, const V* x, const O&, Tally&) {
    // Dividing by the larger coordinate keeps the squares in range.
    const V size = select(magnitude(x[0]) > magnitude(x[1]), magnitude(x[0]), magnitude(x[1]));
    const V up = x[0] / size, right = x[1] / size, scaled = g / (up * up + right * right);
    const Mask<V> valid = is_finite(x[0]) && is_finite(x[1]) && size > V(0);
    return {{scaled * right / size, -(scaled * up) / size}, {valid, valid}};
  }
};

}  // namespace numguard
