// Inverses and systems, by elimination with partial pivoting. Cofactors would be quicker, but they
// lose twice as many digits on a matrix with two small singular values.
#pragma once

#include "core/conditioning.h"
#include "core/small/job.h"

namespace numguard {

// Of the matrix times `scale`, which is 1 unless the steps would leave the range of the type.
template <class V, int N>
struct Elimination {
  using C = Scalar<V>;
  V scale, inverse[N][N];  // by columns
  Mask<V> is_finite_input, is_singular, has_inverse;

  NG_INLINE explicit Elimination(const V* x) {
    constexpr bool kDouble = sizeof(C) == 8;
    const V largest = largest_magnitude<N * N>(x);
    scale = select(largest > V(C(kDouble ? 0x1p1000 : 0x1p110)), V(0x1p-20), V(1));
    scale = select(largest < V(C(kDouble ? 0x1p-500 : 0x1p-60)), V(C(kDouble ? 0x1p500 : 0x1p60)),
                   scale);
    NG_EACH (i, N)
      NG_EACH (j, N) lu[i][j] = x[i * N + j] * scale;
    factor();
    // As `Changes` in core/conditioning.h.
    V squares(0), trace(-N);
    NG_EACH (i, N) {
      NG_EACH (j, N) inverse[i][j] = V(i == j);
      solve(inverse[i]);
      NG_EACH (j, N) {
        const V change = x[i * N + j] * scale * inverse[i][j];
        squares = multiply_add(change, change, squares), trace = trace + change;
      }
    }
    has_inverse = squares <= V(kLostSquares<C>) && magnitude(trace) <= V(kLostShare);
    is_finite_input = has_inverse, is_singular = !has_inverse;
    if (NG_LIKELY(all(has_inverse))) return;
    is_finite_input = probe_of<N * N>(x) == V(0);
    Mask<V> has_zero_pivot = pivots[0].number == V(0);
    NG_EACH (k, N - 1) has_zero_pivot = has_zero_pivot || pivots[k + 1].number == V(0);
    is_singular = is_singular && (has_zero_pivot || probe_of<N * N>(inverse[0]) == V(0));
  }

  NG_INLINE void solve(V* b) const {
    NG_EACH (k, N) {
      NG_EACH (i, N)
        if (i > k) exchange_if(is_exchanged[k][i], b[k], b[i]);
      NG_EACH (i, N)
        if (i > k) b[i] = multiply_add(-lu[i][k], b[k], b[i]);
    }
    NG_EACH (step, N) {
      const int k = N - 1 - step;
      b[k] = pivots[k].divide(b[k]);
      NG_EACH (i, N)
        if (i < k) b[i] = multiply_add(-lu[i][k], b[k], b[i]);
    }
  }

  // `fits` is whether the result does.
  template <class Tally>
  NG_INLINE SmallOutcome<V> judge(Mask<V> is_finite_too, Mask<V> fits, const SmallOptions& options,
                                  Tally& tally) const {
    const Mask<V> genuine = has_inverse && fits;
    if (!options.backward && !NG_LIKELY(all(genuine))) {
      blame(!genuine, tally)
          .when(!(is_finite_input && is_finite_too), kNonfiniteInput)
          .when(is_singular, kZeroDenominator)
          .otherwise(kOverflow);
    }
    return {genuine, genuine};
  }

 private:
  V lu[N][N];
  CorrectedDivisor<V> pivots[N];
  Mask<V> is_exchanged[N][N];

  NG_INLINE void factor() {
    NG_EACH (k, N) {
      NG_EACH (i, N) {
        if (i <= k) continue;
        is_exchanged[k][i] = magnitude(lu[i][k]) > magnitude(lu[k][k]);
        NG_EACH (j, N)
          if (j >= k) exchange_if(is_exchanged[k][i], lu[k][j], lu[i][j]);
      }
      pivots[k].set(lu[k][k]);
      NG_EACH (i, N) {
        if (i <= k) continue;
        lu[i][k] = pivots[k].divide(lu[i][k]);
        NG_EACH (j, N)
          if (j > k) lu[i][j] = multiply_add(-lu[i][k], lu[k][j], lu[i][j]);
      }
    }
  }
};

template <int N>
struct SmallInverse {
  static constexpr const char* kName = "inv";
  static constexpr int kSize = N, kInputs = 1, kOperands = 2;
  NG_INLINE static constexpr Width width(int) { return {2, N}; }

  template <class V, class Tally>
  NG_INLINE static SmallOutcome<V> apply(V* row, const SmallOptions& options, Tally& tally) {
    const Elimination<V, N> found(row);
    V* const result = row + N * N;
    V inverse[N * N];
    NG_EACH (i, N)
      NG_EACH (j, N) inverse[i * N + j] = found.inverse[j][i] * found.scale;
    if (options.backward) {
      NG_EACH (j, N) {
        V half[N];  // a column of the gradient times the inverse's transpose
        NG_EACH (k, N) half[k] = fused_dot<N>(result + k * N, inverse + j * N);
        NG_EACH (i, N) {
          V sum(0);
          NG_EACH (k, N) sum = multiply_add(-inverse[k * N + i], half[k], sum);
          row[i * N + j] = sum;
        }
      }
    } else {
      NG_EACH (i, N * N) result[i] = inverse[i];
    }
    return found.judge(found.is_finite_input, probe_of<N * N>(inverse) == V(0), options, tally);
  }
};

// Each right side, and each solution, is an operand of its own.
template <int N>
struct SmallSolve {
  static constexpr const char* kName = "solve";
  static constexpr int kSize = N, kInputs = 1 + kMostRightSides, kOperands = kSmallOperands;
  NG_INLINE static constexpr Width width(int k) { return {k == 0 ? 2 : 1, N}; }

  template <class V, class Tally>
  NG_INLINE static SmallOutcome<V> apply(V* row, const SmallOptions& options, Tally& tally) {
    const Elimination<V, N> found(row);
    NG_EACH (i, N * N) row[i] = V(0);
    V of_right(0), of_solution(0);  // as `probe_of`
    NG_UNROLL_ON_GPU
    for (int side = 0; side < kMostRightSides; ++side) {
      if (side == options.right_sides) break;
      V *const right = row + N * (N + side), *const result = right + N * kMostRightSides;
      V x[N];
      of_right = of_right + probe_of<N>(right);
      NG_EACH (i, N) x[i] = right[i] * found.scale;
      found.solve(x);
      of_solution = of_solution + probe_of<N>(x);
      if (options.backward) {
        NG_EACH (i, N) {
          right[i] = fused_dot<N>(found.inverse[i], result) * found.scale;
          NG_EACH (j, N) row[i * N + j] = multiply_add(-right[i], x[j], row[i * N + j]);
        }
      } else {
        NG_EACH (i, N) result[i] = x[i];
      }
    }
    return found.judge(of_right == V(0), of_solution == V(0), options, tally);
  }
};

}  // namespace numguard
