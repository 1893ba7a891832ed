// Cholesky factors, with the least jitter that each matrix needs. As
// numguard/reference/cholesky.py.
#pragma once

#include "core/small/job.h"

namespace numguard {

// Of the lower triangle of `x`, with `jitter` added to its diagonal.
template <class V, int N>
struct CholeskyFactor {
  V lower[N][N];
  CorrectedDivisor<V> diagonal[N];

  // Returns where the factor is sound. Any bad entry ends up in a pivot.
  NG_INLINE Mask<V> attempt(const V* x, V jitter) {
    Mask<V> is_sound;
    NG_EACH (j, N) {
      V pivot = x[j * N + j] + jitter;
      NG_EACH (k, N)
        if (k < j) pivot = multiply_add(-lower[j][k], lower[j][k], pivot);
      const Mask<V> is_positive = pivot > V(0) && is_finite(pivot);
      is_sound = j == 0 ? is_positive : is_sound && is_positive;
      diagonal[j].set(square_root(pivot));
      NG_EACH (i, N) {
        V rest = x[i * N + j];
        NG_EACH (k, N)
          if (k < j && j < i) rest = multiply_add(-lower[i][k], lower[j][k], rest);
        lower[i][j] = i > j ? diagonal[j].divide(rest) : i == j ? diagonal[j].number : V(0);
      }
    }
    return is_sound;
  }

  // Divides `b` by the factor's transpose.
  NG_INLINE void substitute(V* b) const {
    NG_EACH (step, N) {
      const int k = N - 1 - step;
      b[k] = diagonal[k].divide(b[k]);
      NG_EACH (i, N)
        if (i < k) b[i] = multiply_add(-lower[k][i], b[k], b[i]);
    }
  }

  NG_INLINE void backward(const V* g, V* by) const {
    V inner[N][N];  // half the lower triangle of the factor's transpose times `g`, mirrored
    NG_EACH (i, N)
      NG_EACH (j, N) {
        if (j > i) continue;
        V sum(0);
        NG_EACH (k, N)
          if (k >= i) sum = multiply_add(lower[k][i], g[k * N + j], sum);
        inner[i][j] = inner[j][i] = V(0.5) * sum;
      }
    NG_EACH (i, N) substitute(inner[i]);
    NG_EACH (j, N) {
      V column[N];
      NG_EACH (i, N) column[i] = inner[i][j];
      substitute(column);
      NG_EACH (i, N)
        if (i >= j) by[i * N + j] = by[j * N + i] = column[i];
    }
  }
};

// The results are the factor and the jitter.
template <int N>
struct SmallCholesky {
  static constexpr const char* kName = "cholesky";
  static constexpr int kSize = N, kInputs = 1, kOperands = 3;
  NG_INLINE static constexpr Width width(int k) { return {k == 2 ? 0 : 2, N}; }

  template <class V, class Tally>
  NG_INLINE static SmallOutcome<V> apply(V* row, const SmallOptions& options, Tally& tally) {
    CholeskyFactor<V, N> factor;
    V jitter(0);
    const Mask<V> genuine = factor.attempt(row, jitter);
    Mask<V> kept = genuine;
    if (!NG_LIKELY(all(genuine))) {
      jitter = least_jitter(row, !genuine, Scalar<V>(options.max_jitter));
      kept = factor.attempt(row, jitter);
      V symmetric[N * N];
      read_symmetric<N>(row, symmetric);
      if (!options.backward) {
        blame(!genuine, tally)
            .when(!(probe_of<N * N>(symmetric) == V(0)), kNonfiniteInput)
            .when(kept, kZeroDenominator)
            .otherwise(kDomain);
      }
    }
    V* const result = row + N * N;
    if (options.backward) {
      factor.backward(result, row);
    } else {
      NG_EACH (i, N)
        NG_EACH (j, N) result[i * N + j] = factor.lower[i][j];
      result[N * N] = jitter;
    }
    return {genuine, kept};
  }

 private:
  // The last of `most`, `most / 2`, `most / 4`, ... that works, or 0. It is found by steps of 2^64,
  // 2^32 and so on, each of which is taken for as long as it works.
  template <class V>
  NG_INLINE static V least_jitter(const V* x, Mask<V> fails, Scalar<V> share) {
    using C = Scalar<V>;
    V largest = x[0], smallest(static_cast<C>(kInfinity));
    NG_EACH (i, N) {
      const V entry = x[i * N + i];
      largest = maximum(largest, entry);
      smallest = select(entry > V(0) && entry < smallest, entry, smallest);
    }
    // Less than this is lost in rounding on every positive entry of the diagonal.
    const V least =
        maximum(smallest * V(kEpsilon<C> / 2), V(C(sizeof(C) == 4 ? 0x1p-126 : 0x1p-1022)));
    V jitter(0), tried = largest * V(share);
    Mask<V> may_work = fails && tried > V(0);
    NG_NO_UNROLL
    for (C step = 0x1p-64; step <= C(0.5);) {
      if (any(may_work)) may_work = may_work && CholeskyFactor<V, N>().attempt(x, tried);
      jitter = select(may_work, tried, jitter);
      if (!any(may_work)) step = square_root(step);
      tried = jitter * V(step), may_work = tried >= least;
    }
    return jitter;
  }
};

}  // namespace numguard
