// Whether a matrix is singular to working precision: whether rounding its entries would move its
// determinant by more than a share `kLostShare` of itself. Scaling a row or a column does not
// change that share, so a matrix that is only badly scaled passes.
// As `_is_lost` in numguard/reference/systems.py.
#pragma once

#include "core/batches.h"

namespace numguard {

constexpr double kLostShare = 1.0 / 16;

// For the sum of the squared changes, each relative to the determinant and in units of rounding.
template <class C>
constexpr C kLostSquares = kLostShare * kLostShare / (double{kEpsilon<C>} * kEpsilon<C>);

// That sum, from a matrix and its inverse. It is not finite if either of them is not. Rows of mixed
// scales can make LAPACK invert a regular neighbour of a singular matrix. The trace of the product
// is then off by the share of the determinant that it lost.
template <class C, class Team>
NG_INLINE C squared_changes(const Matrices& matrix, const Matrices& inverse, int64_t item,
                            const Team& team) {
  C sum = 0;
  double trace = 0;
  matrix.for_each<C>(item, team, [&](C x, int64_t row, int64_t column) NG_LAMBDA {
    const C change = x * inverse.at<C>(item, column, row);
    sum += change * change, trace += change;
  });
  return team.sum(sum) +
         (magnitude(team.sum(trace) - matrix.rows) > kLostShare ? 2 * kLostSquares<C> : 0);
}

// The same question for LAPACK's L and U, without the time that an inverse would take. The
// determinant is the product of the pivots, so it is enough to ask the likeliest to be lost.
template <class C, class Team>
struct Pivots {
  const Matrices &matrix, &factors, &scratch;  // the last has two rows
  int64_t item;
  const Team& team;

  NG_INLINE bool has_lost_one() const {
    const int64_t last = factors.rows - 1;
    if (Team::size == 1 && last < 8 && is_far_from_lost()) return false;
    C worst = 0;  // how many times the terms of a pivot are larger than what is left of them
    int64_t place = 0;
    NG_NO_UNROLL
    for (int64_t k = 1 + team.rank(); k <= last; k += team.size) {
      C terms = 0;
      NG_NO_UNROLL
      for (int64_t j = 0; j < k; ++j) terms += magnitude(lu(k, j) * lu(j, k));
      if (terms > worst * magnitude(lu(k, k))) worst = terms / magnitude(lu(k, k)), place = k;
    }
    const C worst_of_all = team.largest(worst);
    const bool cancels = worst_of_all > 256;
    if (cancels) {
      place = team.largest(C(worst == worst_of_all ? place : 0));
      if (place < last && is_lost(place)) return true;
    }
    // In a small matrix, a row of another scale can hide the cancellation from the pivots.
    return (cancels || last < 8) && is_lost(last);
  }

 private:
  NG_INLINE C lu(int64_t row, int64_t column) const { return factors.at<C>(item, row, column); }

  // No cofactor is larger than the product of the other rows' sums.
  NG_INLINE bool is_far_from_lost() const {
    C bound = factors.rows, determinant = 1;
    NG_NO_UNROLL
    for (int64_t row = 0; row < factors.rows; ++row) {
      C sum = 0;
      NG_NO_UNROLL
      for (int64_t column = 0; column < factors.rows; ++column)
        sum += magnitude(matrix.at<C>(item, row, column));
      bound *= sum, determinant *= lu(row, row);
    }
    return bound * C(kEpsilon<C> / kLostShare) < magnitude(determinant);
  }

  // A change E of the matrix moves pivot k by the share `left E right`, where `left` is row k of
  // L's inverse and `right` column k of U's. Rounding leaves an E of the size of |L| |U|.
  NG_INLINE bool is_lost(int64_t k) const {
    C *const left = &scratch.at<C>(item, 0, 0), *const right = &scratch.at<C>(item, 1, 0);
    C squares = 0;
    NG_NO_UNROLL
    for (int64_t m = k; m >= 0; --m) {
      C down = 0, across = 0, down_squares = 0, across_squares = 0;
      NG_NO_UNROLL
      for (int64_t i = m + 1 + team.rank(); i <= k; i += team.size) {
        const C below = left[i] * lu(i, m) * lu(m, m), beside = right[i] * lu(m, i) / lu(m, m);
        down += below, down_squares += below * below;
        across += beside, across_squares += beside * beside;
      }
      down = m == k ? 1 : -team.sum(down), across = m == k ? 1 : -team.sum(across);
      if (team.leads()) left[m] = down / lu(m, m), right[m] = across;
      // These sums also keep the next round from reading what the leader has yet to write.
      squares +=
          (down * down + team.sum(down_squares)) * (across * across + team.sum(across_squares));
    }
    return squares > kLostSquares<C>;
  }
};

}  // namespace numguard
