// The rules for the norm of a vector and for its direction.
#pragma once

#include "core/fixed.h"

namespace numguard {

// Counts a vector that is bad, or lacks a required derivative. Returns its norm and its mask.
template <class V, class O, class Tally>
NG_INLINE Outcome<V> judge_norm(bool normalizes, V norm, Mask<V> finite, Mask<V> nonzero,
                                const O& options, Tally& tally) {
  const Mask<V> fits = finite && norm < V(options.range.limit);
  const Mask<V> smooth = normalizes ? nonzero : nonzero && fits;
  if (NG_LIKELY(all(smooth))) return {norm, smooth};
  const Mask<V> genuine = normalizes ? smooth : fits;
  blame(options.gradient_wanted ? !smooth : !genuine, tally)
      .when(!finite, kNonfiniteInput)
      .when(nonzero, kOverflow)
      .when(normalizes ? !smooth : Mask<V>{}, kZeroDenominator)
      .otherwise(kDomain);
  return {select(fits, norm, keep_if(finite, V(options.range.largest))), genuine};
}

template <bool kNormalizes, bool kIsBackward>
struct EuclideanNorm {
  static constexpr bool kBackward = kIsBackward, kSkipsPadding = false;
  static constexpr double kPadding = 0;
  static constexpr int kJoins = kNormalizes && kBackward ? 4 : 2;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    using C = Scalar<V>;
    constexpr bool kDouble = sizeof(C) == 8;
    const V tiny(C(kDouble ? 0x1p-900 : 0x1p-80));
    V squares = row.sum([](V x, V) NG_LAMBDA { return x * x; });
    // Powers of two that bring the squares into range. An element grows before it is divided and
    // shrinks after, so that a small one keeps its digits.
    V grow(1), shrink(1);
    const bool plain = row.all(squares > tiny && is_finite(squares));
    if (!NG_LIKELY(plain)) {
      grow = select(squares <= tiny, V(C(kDouble ? 0x1p600 : 0x1p100)), grow);
      shrink = select(is_finite(squares), shrink, V(C(kDouble ? 0x1p-600 : 0x1p-90)));
      const V scale = grow * shrink;
      squares = row.sum([&](V x, V) NG_LAMBDA { return (x * scale) * (x * scale); });
    }
    const V scale = grow * shrink, root = square_root(squares);
    const V norm = NG_LIKELY(plain) ? root : root / scale;
    const Mask<V> finite = is_finite(squares), nonzero = finite && squares > V(0);
    // As in torch, a vector shorter than `eps` is divided by that.
    const Mask<V> is_short = kNormalizes ? norm < V(options.eps) : Mask<V>{};
    const V length = select(is_short, V(options.eps) * scale, root);
    const RowDivisor<V> by_length(length);
    const auto direction = [&](V x) NG_LAMBDA { return by_length.divide(x * grow) * shrink; };
    if constexpr (!kBackward) {
      if (kNormalizes) row.write([&](V x, V) NG_LAMBDA { return keep_if(nonzero, direction(x)); });
      return judge_norm(kNormalizes, norm, finite, nonzero, options, tally);
    } else if constexpr (kNormalizes) {
      const auto unit = row.memo(direction);
      V along = row.sum([&](V x, V g) NG_LAMBDA { return g * unit(x); });
      const Mask<V> incoming_finite = incoming_is_finite(row, along);
      along = keep_if(!is_short, along);
      // Its length is in range, so this is finite.
      const V inverse = V(1) / length;
      row.write([&](V x, V g) NG_LAMBDA {
        const V gradient = (g - unit(x) * along) * inverse * scale;
        return saturate(keep_if(nonzero, gradient), incoming_finite, options.range, tally);
      });
    } else {
      const Mask<V> smooth = nonzero && norm < V(options.range.limit);
      row.write([&](V x, V g) NG_LAMBDA {
        return saturate(keep_if(smooth, g * direction(x)), is_finite(g), options.range, tally);
      });
    }
    return {};
  }
};

// The same for vectors of a length that is known when it is compiled.
template <bool kNormalizes, int kSize>
struct ShortNorm {
  static constexpr const char* kName = kNormalizes ? "normalize" : "norm";
  static constexpr int kInputs = 1;
  static constexpr Width kIn{1, kSize}, kOut{kNormalizes, kSize};

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O& options, Tally& tally) {
    HeldRow<V, kSize> row{x, x, 0, out};
    const Outcome<V> norm =
        EuclideanNorm<kNormalizes, false>::template apply<V>(row, options, tally);
    if (!kNormalizes) out[0] = norm.value;
    return norm.genuine;
  }

  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    HeldRow<V, kSize> row{x, g, kNormalizes, by};
    EuclideanNorm<kNormalizes, true>::template apply<V>(row, options, tally);
  }
};

// Any other order above 0, infinity included. It measures in units of the largest element.
template <bool kIsBackward>
struct OtherNorm {
  static constexpr bool kBackward = kIsBackward, kSkipsPadding = false;
  static constexpr double kPadding = 0;
  static constexpr int kJoins = kBackward ? 4 : 2;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    const Scalar<V> order = options.order;
    const bool is_maximum = !is_finite(order);
    const V peak = row.largest([](V x, V) NG_LAMBDA { return magnitude(x); });
    // A sum of magnitudes that cannot overflow gets no unit, so it rounds as the plain op does.
    const V unit = select(peak > V(order == 1 ? 0x1p60 : 0), peak, V(1));
    const auto raised = [&](V ratio, Scalar<V> exponent) NG_LAMBDA {
      if (is_maximum) return keep_if(ratio == V(1), ratio) + ratio * V(0);  // counts the ties
      return exponent == 1 ? ratio : exponent == 0 ? V(1) : power(ratio, V(exponent));
    };
    const V total = row.sum([&](V x, V) NG_LAMBDA { return raised(magnitude(x) / unit, order); });
    const V root = is_maximum ? keep_if(total > V(0), V(1)) : raised(total, 1 / order);
    const V norm = root * unit;
    const Mask<V> finite = is_finite(total), nonzero = finite && total > V(0);
    const Mask<V> is_short = norm < V(options.eps);
    const auto divided = [&](V x) NG_LAMBDA {
      return x / select(is_short, V(options.eps), unit) / select(is_short, V(1), root);
    };
    if constexpr (!kBackward) {
      if (options.normalizes)
        row.write([&](V x, V) NG_LAMBDA { return keep_if(nonzero, divided(x)); });
      return judge_norm(options.normalizes, norm, finite, nonzero, options, tally);
    } else {
      V along(0);
      if (options.normalizes) along = row.sum([&](V x, V g) NG_LAMBDA { return g * divided(x); });
      const Mask<V> incoming_finite = incoming_is_finite(row, along);
      const Mask<V> smooth =
          options.normalizes ? nonzero : nonzero && norm < V(options.range.limit);
      row.write([&](V x, V g) NG_LAMBDA {
        const V size = raised(magnitude(x) / unit / root, order - 1);
        const V slope = keep_if(!(x == V(0)), with_sign(is_maximum ? size / total : size, x));
        const V gradient =
            options.normalizes ? divided(g - slope * keep_if(!is_short, along)) : g * slope;
        return saturate(keep_if(smooth, gradient), incoming_finite && is_finite(g), options.range,
                        tally);
      });
      return {};
    }
  }
};

}  // namespace numguard
