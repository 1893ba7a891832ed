// Rules for matrices so small that a lane holds one, in place of LAPACK's loop over a batch.
//
// A rule works in place on a `row` of numbers: its inputs and then its results, each row by row.
// Forward writes the results. Backward finds the incoming gradients there, and writes those of the
// inputs over the inputs. It factors the matrix again with the same code, so it keeps nothing.
//
// A rule has `kName`, `kSize`, `kInputs`, `kOperands`, `width(k)`, and
//   apply(row, options, tally)    which counts in forward, and is right for any bit pattern
// What a lane gets must not depend on the lanes beside it.
#pragma once

#include "core/fixed.h"

#define NG_EACH(i, count) NG_UNROLL for (int i = 0; i < (count); ++i)
// A GPU keeps the row in registers, so it cannot index it at run time. A CPU is spared the code.
#ifdef __CUDA_ARCH__
#define NG_UNROLL_ON_GPU NG_UNROLL
#else
#define NG_UNROLL_ON_GPU
#endif

namespace numguard {

constexpr int kLargestSmall = 4, kMostRightSides = 4;
constexpr int kSmallOperands = 1 + 2 * kMostRightSides;
constexpr int kLongestRow = kLargestSmall * (kLargestSmall + 2 * kMostRightSides);

// One number, vector or matrix for each item, with strides in bytes. A vector is a row. Null `data`
// reads as zeros, and is not written.
struct SmallOperand {
  char* data;
  int64_t stride, row_step, column_step;
};

struct SmallOptions {
  bool backward;
  bool parts_ties;  // as Note [Ties] has it, since a gradient is wanted
  int right_sides;
  double fill, max_jitter;
};

struct SmallJob {
  int rule;  // its place in SmallRules
  DType dtype;
  int64_t count;
  SmallOptions options;
  SmallOperand read[kSmallOperands], written[kSmallOperands];
  bool* mask;
};

// Where operand `k` starts in the row.
template <class Rule>
NG_INLINE constexpr int place_of_operand(int k) {
  int place = 0;
  NG_EACH (before, Rule::kOperands) place += before < k ? Rule::width(before).count() : 0;
  return place;
}

template <class V>
struct SmallOutcome {
  Mask<V> genuine;
  Mask<V> kept;  // elsewhere the results are filled, and the gradients are 0
};

template <class V>
NG_INLINE void fill_results(V* results, int count, Mask<V> kept, double fill) {
  if (NG_LIKELY(all(kept))) return;
  NG_UNROLL_ON_GPU
  for (int i = 0; i < count; ++i) results[i] = select(kept, results[i], V(Scalar<V>(fill)));
}

template <class V>
NG_INLINE Mask<V> are_finite(const V* x, int count) {
  V probe(0);
  NG_UNROLL_ON_GPU
  for (int i = 0; i < count; ++i) probe = multiply_add(x[i], V(0), probe);
  return probe == V(0);
}

// Zeros the `count` gradients at `by` where nothing passes, and saturates them.
template <class V, class Tally>
NG_INLINE void finish_small_gradients(V* by, int count, Mask<V> incoming_finite, Mask<V> kept,
                                      Tally& tally) {
  if (NG_LIKELY(all(kept && are_finite(by, count)))) return;
  const auto range = range_of<Scalar<V>>(DType::kFloat64);  // for a float, that of float32
  NG_UNROLL_ON_GPU
  for (int i = 0; i < count; ++i)
    by[i] = saturate(keep_if(kept, by[i]), incoming_finite, range, tally);
}

// Many quotients by one number. Each is corrected, so that one that should be exact is.
template <class V>
struct CorrectedDivisor {
  V number, reciprocal;

  NG_INLINE void set(V to) { number = to, reciprocal = V(1) / to; }
  NG_INLINE V divide(V x) const {
    const V rough = x * reciprocal;
    return multiply_add(multiply_add(-rough, number, x), reciprocal, rough);
  }
};

template <int kCount, class V>
NG_INLINE V fused_dot(const V* a, const V* b) {
  V sum = a[0] * b[0];
  NG_EACH (i, kCount - 1) sum = multiply_add(a[i + 1], b[i + 1], sum);
  return sum;
}

template <class V>
NG_INLINE void exchange_if(Mask<V> mask, V& a, V& b) {
  const V first = select(mask, b, a);
  b = select(mask, a, b), a = first;
}

// A symmetric matrix from the lower triangle of `x`.
template <int N, class V>
NG_INLINE void read_symmetric(const V* x, V* m) {
  NG_EACH (i, N)
    NG_EACH (j, N) m[i * N + j] = j <= i ? x[i * N + j] : x[j * N + i];
}

}  // namespace numguard
