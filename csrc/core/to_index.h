#pragma once

#include "core/elementwise.h"

namespace numguard {

// The inputs are a coordinate and its size. An infinite size means anything that fits an int64.
struct ToIndex {
  static constexpr const char* kName = "to_index";
  static constexpr int kInputs = 2;

  template <class V, class O, class Tally>
  NG_INLINE static Outcome<V> forward(const V* x, const O& options, Tally& tally) {
    const V cell = round_down(x[0]), int64_end = V(0x1p63);
    const V lowest = select(is_finite(x[1]), V(0), -int64_end);
    const Mask<V> genuine = cell >= lowest && cell < x[1] && cell < int64_end;
    if (holds(genuine, tally)) return {cell, genuine};
    blame(!genuine, tally).when(!is_finite(x[0]), kNonfiniteInput).otherwise(kOutOfBounds);
    const V other = options.saturates ? keep_if(cell > V(0), x[1] - V(1)) : V(options.fill);
    return {select(genuine, cell, other), genuine};
  }

  template <class V, class O, class Tally>
  NG_INLINE static Partials<V> backward(V, const V*, const O&, Tally&) {
    return {};  // an integer has no gradient
  }
};

}  // namespace numguard
