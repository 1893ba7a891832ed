// What every rule of a fixed width is given: rows of `kIn` numbers become rows of `kOut`.
//
// A rule has `kName`, `kInputs`, `kIn` and `kOut`, each a `Width`, and
//   forward(x, out, options, tally)       which returns where the result is genuine
//   backward(g, x, by, options, tally)    which leaves finite gradients in `by`
// `x` and `by` hold the rows of all inputs, one after another. Both are right for any bit pattern.
#pragma once

#include "core/rows.h"

namespace numguard {

constexpr int kWidest = 9;

// The last dimensions of a tensor: none, one or two, of this size.
struct Width {
  int dims, size;

  NG_INLINE constexpr int count() const { return dims == 0 ? 1 : dims == 1 ? size : size * size; }
};

// Forward writes the value and the mask; backward, the two gradients. As `ElementwiseOperand`.
struct FixedJob {
  int rule;  // its place in FixedRules
  bool backward, gradient_wanted;
  DType dtype;
  double eps;
  Loop<kElementwiseOperands> rows;
  char* data[kElementwiseOperands];               // null for a result that is not wanted
  int64_t within[kElementwiseOperands][kWidest];  // where each number of a row lies, in bytes

  // Whether neighbouring rows, and the numbers of each, follow one another without a gap.
  NG_INLINE bool is_dense(int k, int width) const {
    const int64_t size = float_size(dtype);
    bool dense = rows.stride[0][k] == width * size;
    for (int i = 0; i < width; ++i) dense &= within[k][i] == i * size;
    return dense;
  }
};

template <class C>
struct FixedOptions {
  Range<C> range;
  C eps;
  bool gradient_wanted;

  NG_INLINE explicit FixedOptions(const FixedJob& job)
      : range(range_of<C>(job.dtype)), eps(job.eps), gradient_wanted(job.gradient_wanted) {}
};

// 0 where all are finite, and NaN elsewhere.
template <int kCount, class V>
NG_INLINE V probe_of(const V* x) {
  V probe = x[0] * V(0);
  NG_UNROLL
  for (int i = 1; i < kCount; ++i) probe = multiply_add(x[i], V(0), probe);
  return probe;
}

template <int kCount, class V>
NG_INLINE V dot(const V* a, const V* b) {
  V sum = a[0] * b[0];
  NG_UNROLL
  for (int i = 1; i < kCount; ++i) sum = sum + a[i] * b[i];
  return sum;
}

template <int kCount, class V>
NG_INLINE V largest_magnitude(const V* x) {
  V largest = magnitude(x[0]);
  NG_UNROLL
  for (int i = 1; i < kCount; ++i) largest = maximum(largest, magnitude(x[i]));
  return largest;
}

// Ends a rule's backward: zeros where nothing passes, and saturation.
template <class Rule, class V, class O, class Tally>
NG_INLINE void finish_gradients(Mask<V> passes, const V* g, V* by, const O& options, Tally& tally) {
  constexpr int kCount = Rule::kInputs * Rule::kIn.count();
  V size = magnitude(by[0]);
  NG_UNROLL
  for (int i = 1; i < kCount; ++i) size = size + magnitude(by[i]);
  if (NG_LIKELY(all(passes && size < V(options.range.limit)))) return;
  const Mask<V> incoming_finite = probe_of<Rule::kOut.count()>(g) == V(0);
  NG_UNROLL
  for (int i = 0; i < kCount; ++i)
    by[i] = saturate(keep_if(passes, by[i]), incoming_finite, options.range, tally);
}

// The `Row` of core/rows.h, in registers. So a rule along a dimension serves a fixed width too.
template <class V, int kSize>
struct HeldRow {
  const V *x, *g;
  int gradient_step;
  V* out;

  template <class Term>
  NG_INLINE V sum(Term&& term) const {
    V total = term(x[0], g[0]);
    NG_UNROLL
    for (int i = 1; i < kSize; ++i) total = total + term(x[i], g[i * gradient_step]);
    return total;
  }

  template <class Value>
  NG_INLINE void write(Value&& value) const {
    NG_UNROLL
    for (int i = 0; i < kSize; ++i) out[i] = value(x[i], g[i * gradient_step]);
  }

  template <class Function>
  NG_INLINE static Function memo(Function function) {
    return function;
  }
  NG_INLINE static bool all(Mask<V> mask) { return !any(!mask); }
};

}  // namespace numguard
