// Whether a matrix is singular to working precision: whether rounding its entries would move its
// determinant by more than a share `kLostShare` of itself. Scaling a row or a column does not
// change that share, so a matrix that is only badly scaled passes.
// As `is_lost` in numguard/reference/systems.py.
#pragma once

#include "core/batches.h"

namespace numguard {

constexpr double kLostShare = 1.0 / 16;

// For the sum of the squared changes, each relative to the determinant and in units of rounding.
template <class C>
constexpr C kLostSquares = kLostShare * kLostShare / (double{kEpsilon<C>} * kEpsilon<C>);

template <class C>
struct Pair {
  C first, second;

  NG_INLINE Pair operator*(Pair b) const { return {first * b.first, second * b.second}; }
};

// That sum, from a matrix and its inverse. It is not finite if either of them is not. Rows of mixed
// scales can make LAPACK invert a regular neighbour of a singular matrix. The trace of the product
// is then off by the share of the determinant that it lost.
template <class C>
struct Changes {
  double trace;
  C squares;

  // Of this thread's places.
  template <class Team>
  NG_INLINE void add(const Matrices& matrix, const Matrices& transposed_inverse, int64_t item,
                     const Team& team) {
    const auto get = [&](int64_t row, int64_t column) NG_LAMBDA {
      return Pair<C>{matrix.at<C>(item, row, column), transposed_inverse.at<C>(item, row, column)};
    };
    const bool as_one_line = matrix.is_one_line() && transposed_inverse.is_one_line();
    matrix.walk<4>(team, as_one_line, get, [&](Pair<C> pair) NG_LAMBDA {
      const C change = pair.first * pair.second;
      squares += change * change, trace += change;
    });
  }

  NG_INLINE bool lose(int64_t rows) const {
    return squares + (magnitude(trace - rows) > kLostShare ? 2 * kLostSquares<C> : 0) >
           kLostSquares<C>;
  }
};

// How many times the terms of a pivot are larger than what is left of them.
template <class C>
struct Cancellation {
  C times;  // negative if no pivot need be asked
  int place;
};

// The same question for LAPACK's L and U, without the time that an inverse would take. The
// determinant is the product of the pivots, so it is enough to ask the likeliest to be lost.
template <class C, class Team>
struct Pivots {
  static constexpr int kRun = Team::kIsOne ? 1 : 4;
  const Matrices &matrix, &factors, &scratch;  // the last has two rows
  int64_t item;
  const Team& team;

  // Among this thread's pivots.
  NG_INLINE Cancellation<C> worst() const {
    const int size = factors.rows, lane = team.rank % team.lanes;
    if (Team::kIsOne && size <= 8 && is_far_from_lost()) return {-1, 0};
    Cancellation<C> worst = {};
    NG_NO_UNROLL
    for (int first = 1; first < size; first += team.size / team.lanes) {
      const int k = first + team.rank / team.lanes, end = k < size ? k : 0;
      const C pivot = magnitude(lu(end, end));
      C terms = 0;
      in_runs<kRun>(
          lane, end, team.lanes, [&](int j) NG_LAMBDA { return Pair<C>{lu(k, j), lu(j, k)}; },
          [&](Pair<C> pair) NG_LAMBDA { terms += magnitude(pair.first * pair.second); });
      terms = team.sum_lanes(terms);
      if (terms > worst.times * pivot) worst = {terms / pivot, k};
    }
    return worst;
  }

  // Given the worst of all, to a whole team.
  NG_INLINE bool has_lost_one(Cancellation<C> worst) const {
    const int last = factors.rows - 1;
    const bool cancels = worst.times > 256;
    // In a small matrix, a row of another scale can hide the cancellation from the pivots.
    if (!cancels && (last >= 8 || worst.times < 0)) return false;
    NG_NO_UNROLL
    for (int k = cancels ? worst.place : last; !is_lost(k); k = last) {
      if (k == last) return false;
    }
    return true;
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
  //
  // Each thread finds one number of both, from all those after it. It first takes what earlier
  // rounds have found, and then what each thread before it in this round finds.
  NG_INLINE bool is_lost(int k) const {
    C *const left = &scratch.at<C>(item, 0, 0), *const right = &scratch.at<C>(item, 1, 0);
    C squares = 0;
    NG_NO_UNROLL
    for (int top = k; top >= 0; top -= team.size) {
      const bool is_real = team.rank <= top;
      const int m = is_real ? top - team.rank : 0;
      const C pivot = lu(m, m);
      C down = 0, across = 0, down_squares = 0, across_squares = 0;
      const auto add = [&](Pair<C> products) NG_LAMBDA {
        const C below = products.first * pivot, beside = products.second / pivot;
        down += below, down_squares += below * below;
        across += beside, across_squares += beside * beside;
      };
      in_runs<kRun>(
          top + 1, is_real ? k + 1 : 0, 1,
          [&](int i) NG_LAMBDA { return Pair<Pair<C>>{{left[i], right[i]}, {lu(i, m), lu(m, i)}}; },
          [&](Pair<Pair<C>> both) NG_LAMBDA { add(both.first * both.second); });
      int turn = 0;
      const auto take_turn = [&](Pair<C> entries) NG_LAMBDA {
        const bool is_own = is_real && turn == team.rank;
        Pair<C> found = {};
        if (is_own) {
          down = m == k ? 1 : -down, across = m == k ? 1 : -across;
          found = {left[m] = down / pivot, right[m] = across};
          squares += (down * down + down_squares) * (across * across + across_squares);
        }
        found = team.share(found, is_own, turn);
        if (is_real && turn < team.rank) add(found * entries);
        ++turn;
      };
      in_runs<kRun>(
          0, smaller(+team.size, top + 1), 1,
          [&](int i) NG_LAMBDA { return Pair<C>{lu(top - i, m), lu(m, top - i)}; }, take_turn);
    }
    return team.sum(squares) > kLostSquares<C>;
  }
};

}  // namespace numguard
