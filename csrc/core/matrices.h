// The work around torch's own factorisations: judging each matrix of a batch, repairing results and
// gradients, and coupling the vectors of a decomposition.
//
// A `Team` of threads takes one matrix. It has `row`, `rows`, `column` and `columns`, which say
// where a thread starts and how far it steps, `leads()`, and `any(flag)` over its threads.
#pragma once

#include "core/lanes.h"

namespace numguard {

enum class Triangle : uint8_t { kBoth, kLower, kUpper };

// One matrix for each item of a batch, with strides in bytes. Null `data` has no numbers.
struct Matrices {
  char* data;
  int64_t stride, rows, columns, row_step, column_step;
  Triangle read;

  template <class C>
  NG_INLINE C& at(int64_t item, int64_t row, int64_t column) const {
    return numguard::at<C>(data + item * stride + row * row_step + column * column_step);
  }

  template <class C, class Team, class Body>
  NG_INLINE void for_each(int64_t item, const Team& team, Body&& body) const {
    NG_NO_UNROLL
    for (int64_t row = team.row; row < rows; row += team.rows) {
      const int64_t end = read == Triangle::kLower ? row + 1 : columns;
      NG_NO_UNROLL
      for (int64_t column = (read == Triangle::kUpper ? row : 0) + team.column; column < end;
           column += team.columns)
        body(at<C>(item, row, column), row, column);
    }
  }

  template <class C, class Team>
  NG_INLINE bool are_finite(int64_t item, const Team& team) const {
    bool bad = false;
    for_each<C>(item, team, [&](C x, int64_t, int64_t) NG_LAMBDA { bad |= !is_finite(x); });
    return !team.any(bad);
  }
};

// Whether two eigenvalues or singular values are the same but for rounding, given the largest.
// As `_divisors` in numguard/reference/spectral.py.
template <class C>
NG_INLINE bool are_tied(C a, C b, C largest) {
  const C eps = sizeof(C) == 4 ? 0x1p-23 : 0x1p-52;
  return magnitude(a - b) <= 64 * eps * maximum(magnitude(a), magnitude(b)) + 8 * eps * largest;
}

enum class MatrixStep : uint8_t {
  kTame,    // zeros `result` where an input is not finite, for a routine that would raise
  kJudge,   // fills `result` where it is not genuine, and counts
  kFinish,  // zeros the gradient `result` where nothing passes, and saturates it
  kCouple,  // writes to `result` the gradient in the decomposition's own basis
};

struct MatrixJob {
  MatrixStep step;
  DType dtype;
  int64_t count;
  // What must be finite: the operands, or the incoming gradient. For kCouple, the gradient of each
  // set of vectors times those vectors; an eigendecomposition has one set.
  Matrices in[2];
  Matrices result;
  Matrices values, by_values;  // sorted, in one row. To judge, only if a gradient is wanted
  Matrices reciprocals;        // of the values, or 0 for a zero: kCouple writes them if asked
  bool needs_no_zero;          // among the values, as a matrix that is not square does
  const int32_t* info;         // LAPACK's
  bool *verdicts, *mask;       // the first is for backward, which the caller cannot change
  double fill;

  template <class C>
  NG_INLINE C largest_value(int64_t item) const {
    return maximum(magnitude(values.at<C>(item, 0, 0)),
                   magnitude(values.at<C>(item, 0, values.columns - 1)));
  }

  template <class C, class Team>
  NG_INLINE bool has_ties(int64_t item, const Team& team) const {
    if (!values.data) return false;
    const C largest = largest_value<C>(item);
    bool tied = false;
    values.for_each<C>(item, team, [&](C value, int64_t, int64_t i) NG_LAMBDA {
      const bool is_last = i + 1 == values.columns;
      tied |= (!is_last || needs_no_zero) &&
              are_tied(value, is_last ? 0 : values.at<C>(item, 0, i + 1), largest);
    });
    return team.any(tied);
  }

  template <class C, class Team, class Tally>
  NG_INLINE void judge(int64_t item, const Team& team, Tally& tally) const {
    const bool finite = in[0].are_finite<C>(item, team) && in[1].are_finite<C>(item, team);
    const bool regular = !info || info[item] == 0;
    const bool genuine =
        finite && (step == MatrixStep::kTame || (regular && result.are_finite<C>(item, team)));
    const bool tied = genuine && has_ties<C>(item, team);
    if (!genuine)
      result.for_each<C>(item, team, [&](C& x, int64_t, int64_t) NG_LAMBDA { x = C(fill); });
    if (!team.leads() || step == MatrixStep::kTame) return;
    if (verdicts) verdicts[item] = genuine;
    if (mask) mask[item] = genuine;
    if (NG_LIKELY(genuine && !tied)) return;
    blame(true, tally)
        .when(!finite, kNonfiniteInput)
        .when(!regular, kZeroDenominator)
        .when(tied, kDomain)
        .otherwise(kOverflow);
  }

  template <class C, class Team, class Tally>
  NG_INLINE void finish(int64_t item, const Team& team, Tally& tally) const {
    const bool passes = !verdicts || verdicts[item];
    if (NG_LIKELY(passes && result.are_finite<C>(item, team))) return;
    const bool incoming_finite = in[0].are_finite<C>(item, team);
    const Range<C> range = range_of<C>(dtype);
    result.for_each<C>(item, team, [&](C& x, int64_t, int64_t) NG_LAMBDA {
      x = saturate(passes ? x : 0, incoming_finite, range, tally);
    });
  }

  template <class C, class Team>
  NG_INLINE void couple(int64_t item, const Team& team) const {
    const C largest = largest_value<C>(item);
    result.for_each<C>(item, team, [&](C& x, int64_t i, int64_t j) NG_LAMBDA {
      const auto skew = [&](const Matrices& m) NG_LAMBDA {
        return m.data ? (m.at<C>(item, i, j) - m.at<C>(item, j, i)) / 2 : 0;
      };
      const C left = skew(in[0]), right = skew(in[1]);
      const C a = values.at<C>(item, 0, j), b = values.at<C>(item, 0, i);
      // A dropped term still passes on an incoming NaN.
      x = are_tied(a, b, largest) ? left * 0 + right * 0 : (left + right) / (a - b);
      if (in[1].data && !are_tied(a, -b, largest)) x += (left - right) / (a + b);
      if (i != j) return;
      x = by_values.at<C>(item, 0, i);
      if (reciprocals.data) reciprocals.at<C>(item, 0, i) = are_tied(a, C(0), largest) ? 0 : 1 / a;
    });
  }

  template <class C, class Team, class Tally>
  NG_INLINE void run(int64_t item, const Team& team, Tally& tally) const {
    tally.position = item;
    if (step == MatrixStep::kCouple) return couple<C>(item, team);
    step == MatrixStep::kFinish ? finish<C>(item, team, tally) : judge<C>(item, team, tally);
  }
};

struct OneThread {
  static constexpr int row = 0, rows = 1, column = 0, columns = 1;

  NG_INLINE static bool leads() { return true; }
  NG_INLINE static bool any(bool flag) { return flag; }
};

}  // namespace numguard
