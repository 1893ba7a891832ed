// What every elementwise rule is given, and what it gives back.
//
// A rule has `kName`, `kInputs`, `forward(x, options, tally)` and `backward(g, x, options,
// tally)`.
// `forward` is right for any bit pattern. `backward` may return anything where `passes` is false.
#pragma once

#include "core/lanes.h"
#include "core/loop.h"

namespace numguard {

template <class C>
struct Options {
  Range<C> range;
  C eps;
  C fill;
  // The rule's own: div's reciprocal, the floor of log and logit, pow's constant exponent.
  C extra;
  C ceiling;       // of logit
  bool saturates;  // an overflow, or for to_index any bad value, goes to the nearer end
  int wanted;      // bit k: input k requires a gradient
};

template <class V>
struct Outcome {
  V value;
  Mask<V> genuine;
};

template <class V>
struct Partials {
  V gradient[2];
  Mask<V> passes[2];
};

// What stands in for a result that is not genuine, given where it is a mere overflow.
template <class V, class O>
NG_INLINE V replacement(V value, Mask<V> may_overflow, const O& options) {
  if (!options.saturates) return V(options.fill);
  return select(may_overflow && value == value, with_sign(V(options.range.largest), value),
                V(options.fill));
}

// The operands of a job. Forward writes the value and the mask; backward, the two gradients.
enum ElementwiseOperand {
  kFirstOut,
  kSecondOut,
  kFirstIn,
  kSecondIn,
  kIncoming,
  kElementwiseOperands
};

struct ElementwiseJob {
  int rule;  // its place in Rules
  bool backward;
  DType dtype;  // of the arithmetic's result
  Loop<kElementwiseOperands> loop;
  char* data[kElementwiseOperands];  // null: an output that is not wanted, or a constant input
  DType stored[kElementwiseOperands];
  double constant[kElementwiseOperands];
  int summed;  // the gradient that is added up along dimension 0 of the loop, or -1
  Options<float> single_options;
  Options<double> double_options;

  template <class C>
  NG_INLINE const Options<C>& options() const {
    if constexpr (sizeof(C) == 4) {
      return single_options;
    } else {
      return double_options;
    }
  }
};

// One element, or one pack, of either direction. `x` is the inputs, then the incoming gradient.
template <class Rule, bool kBackward, class V, class Tally>
NG_INLINE void apply(const V (&x)[3], V (&out)[2], const Options<Scalar<V>>& options,
                     Tally& tally) {
  if constexpr (kBackward) {
    const Partials<V> partials = Rule::backward(x[2], x, options, tally);
    NG_UNROLL
    for (int k = 0; k < Rule::kInputs; ++k) {
      if (!(options.wanted >> k & 1)) continue;
      V gradient = partials.gradient[k];
      if (!holds(partials.passes[k], tally)) gradient = keep_if(partials.passes[k], gradient);
      out[k] = saturate(gradient, is_finite(x[2]), options.range, tally);
    }
  } else {
    const Outcome<V> outcome = Rule::forward(x, options, tally);
    out[0] = outcome.value;
    out[1] = keep_if(outcome.genuine, V(1));
  }
}

template <class Rule, bool kBackward>
NG_INLINE constexpr bool reads_input(int k) {
  return k < Rule::kInputs || (kBackward && k == 2);
}

}  // namespace numguard
