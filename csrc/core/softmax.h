// The rule for softmax. Backward starts from the input again, which reads no more than torch's
// does.
#pragma once

#include "core/rows.h"

namespace numguard {

template <bool kIsBackward>
struct Softmax {
  static constexpr bool kBackward = kIsBackward, kSkipsPadding = false;
  static constexpr double kPadding = -kInfinity;
  static constexpr int kJoins = kBackward ? 3 : 2;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    const Weighing<V, Row> weighing(row);
    const V shift = weighing.shift;
    const auto weight = row.memo([&](V x) NG_LAMBDA { return Row::exponential(x - shift); });
    const V total = weighing.total(row, weight);
    const Mask<V> genuine = total > V(0);
    const V inverse = V(1) / total;
    if constexpr (kBackward) {
      const V along = row.sum([&](V x, V g) NG_LAMBDA { return g * (weight(x) * inverse); });
      const Mask<V> incoming_finite = incoming_is_finite(row, along);
      row.write([&](V x, V g) NG_LAMBDA {
        const V gradient = keep_if(genuine, weight(x) * inverse * (g - along));
        return saturate(gradient, incoming_finite, options.range, tally);
      });
    } else if (NG_LIKELY(row.all(genuine))) {
      row.write([&](V x, V) NG_LAMBDA { return weight(x) * inverse; });
    } else {
      const V infinity(static_cast<Scalar<V>>(kInfinity));
      V share(0);
      if (options.saturates) {
        const V count = row.sum(
            [&](V x, V) NG_LAMBDA { return select(x == x, keep_if(x == infinity, V(1)), x); });
        share = keep_if(count > V(0), V(1) / count);
      }
      row.write([&](V x, V) NG_LAMBDA {
        return select(genuine, weight(x) * inverse, keep_if(x == infinity, share));
      });
      blame(!genuine, tally).when(total == V(0), kZeroDenominator).otherwise(kNonfiniteInput);
    }
    return {V(0), genuine};
  }
};

}  // namespace numguard
