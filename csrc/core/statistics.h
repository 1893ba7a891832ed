// Rules for logsumexp, mean, variance and standard deviation.
#pragma once

#include "core/rows.h"

namespace numguard {

template <bool kIsBackward>
struct LogSumExp {
  static constexpr bool kBackward = kIsBackward, kSkipsPadding = false;
  static constexpr double kPadding = -kInfinity;
  static constexpr int kJoins = 1;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    const Weighing<V, Row> weighing(row);
    const V shift = weighing.shift;
    const auto raised = [&](V x) NG_LAMBDA { return Row::exponential(x - shift); };
    const auto weight = [&]() NG_LAMBDA {
      if constexpr (kBackward) {
        return row.memo(raised);
      } else {
        return raised;
      }
    }();
    const V total = weighing.total(row, weight);
    const V value = shift + logarithm(total);
    const Mask<V> genuine = total > V(0) && value < V(options.range.limit);
    if constexpr (kBackward) {
      const V inverse = V(1) / total;
      row.write([&](V x, V g) NG_LAMBDA { return keep_if(genuine, g * (weight(x) * inverse)); });
      return {};
    } else {
      if (NG_LIKELY(all(genuine))) return {value, genuine};
      const Mask<V> masked = total == V(0), finite = total == total;
      blame(!genuine, tally)
          .when(!finite, kNonfiniteInput)
          .when(masked, kDomain)
          .otherwise(kOverflow);
      const V largest(options.range.largest);
      return {select(genuine, value, keep_if(finite, select(masked, -largest, largest))), genuine};
    }
  }
};

template <bool kIsBackward>
struct Mean {
  static constexpr bool kBackward = kIsBackward, kSkipsPadding = false;
  static constexpr double kPadding = 0;
  static constexpr int kJoins = 3;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    const V count = options.takes_all ? V(options.length)
                                      : row.sum([](V, V chosen) NG_LAMBDA { return chosen; });
    const V total = row.sum([](V x, V chosen) NG_LAMBDA { return keep_if(chosen > V(0), x); });
    V value = total / count;
    Mask<V> finite = is_finite(total);
    if (!NG_LIKELY(row.all(finite))) {
      // A sum of finite numbers may overflow, but their mean cannot.
      const V shrunk =
          row.sum([](V x, V chosen) NG_LAMBDA { return keep_if(chosen > V(0), x * V(0x1p-64)); });
      value = select(finite, value, shrunk / count * V(0x1p64));
      finite = is_finite(shrunk);
    }
    const Mask<V> genuine = finite && count > V(0);
    if constexpr (kBackward) {
      const V each = keep_if(genuine, row.incoming() / count);
      row.write([&](V, V chosen) NG_LAMBDA { return keep_if(chosen > V(0), each); });
      return {};
    } else {
      const V largest(options.range.largest);  // which only rounding can pass
      value = select(magnitude(value) < largest, value, with_sign(largest, value));
      if (NG_LIKELY(all(genuine))) return {value, genuine};
      blame(!genuine, tally).when(!finite, kNonfiniteInput).otherwise(kZeroDenominator);
      return {keep_if(genuine, value), genuine};
    }
  }
};

template <bool kBackward>
constexpr bool kChoosy<Mean<kBackward>> = true;

// It measures from the row's first element, so that constant data deviates by exactly 0.
template <bool kIsBackward>
struct Spread {
  static constexpr bool kBackward = kIsBackward, kSkipsPadding = true;
  static constexpr double kPadding = 0;
  static constexpr int kJoins = 4;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    using C = Scalar<V>;
    constexpr bool kDouble = sizeof(C) == 8;
    V origin = row.first(), grow(1), shrink(1);
    V mean = row.sum([&](V x, V) NG_LAMBDA { return x - origin; }) / V(options.length);
    V squares =
        row.sum([&](V x, V) NG_LAMBDA { return (x - origin - mean) * (x - origin - mean); });
    const auto shifted = [&](V x) NG_LAMBDA { return (x * shrink - origin) * grow; };
    const V tiny(C(kDouble ? 0x1p-900 : 0x1p-80));
    if (!NG_LIKELY(row.all(squares > tiny && is_finite(squares)))) {
      grow = select(squares <= tiny, V(C(kDouble ? 0x1p600 : 0x1p100)), grow);
      shrink = select(is_finite(squares), shrink, V(C(kDouble ? 0x1p-600 : 0x1p-90)));
      origin = origin * shrink;
      mean = row.sum([&](V x, V) NG_LAMBDA { return shifted(x); }) / V(options.length);
      squares =
          row.sum([&](V x, V) NG_LAMBDA { return (shifted(x) - mean) * (shifted(x) - mean); });
    }
    const V freedom(options.freedom), unit = V(1) / (grow * shrink);
    const V variance = squares / freedom, root = square_root(variance);
    const V value = options.takes_root ? root * unit : variance * unit * unit;
    const Mask<V> finite = is_finite(squares), enough = freedom > V(0);
    const Mask<V> genuine = finite && enough && value < V(options.range.limit);
    const Mask<V> smooth = options.takes_root ? genuine && squares > V(0) : genuine;
    if constexpr (kBackward) {
      const V slope = options.takes_root ? V(1) / (freedom * root) : V(2) / freedom * unit;
      row.write([&](V x, V g) NG_LAMBDA {
        const V gradient = keep_if(smooth, g * ((shifted(x) - mean) * slope));
        return saturate(gradient, is_finite(g), options.range, tally);
      });
      return {};
    } else {
      if (NG_LIKELY(all(smooth))) return {value, smooth};
      blame(options.gradient_wanted ? !smooth : !genuine, tally)
          .when(!finite, kNonfiniteInput)
          .when(!enough, kZeroDenominator)
          .when(genuine, kDomain)
          .otherwise(kOverflow);
      return {select(genuine, value, keep_if(finite && enough, V(options.range.largest))), genuine};
    }
  }
};

}  // namespace numguard
