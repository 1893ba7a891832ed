// The work around torch's own factorisations: judging each matrix of a batch, repairing results and
// gradients, and coupling the vectors of a decomposition.
#pragma once

#include "core/conditioning.h"

namespace numguard {

// Whether two eigenvalues or singular values are so close that rounding would spoil a quotient by
// their gap, given the largest. As `are_tied` in numguard/reference/spectral.py.
template <class C>
NG_INLINE bool are_tied(C a, C b, C largest) {
  return magnitude(a - b) <=
         kEpsilon<C> * (512 * maximum(magnitude(a), magnitude(b)) + 8 * largest);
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
  Matrices matrix;             // in[0] in its own order, if `result` is its inverse
  Matrices factors, scratch;   // L and U of in[0], if `result` solves it; and two rows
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
    const C changes = matrix.data ? squared_changes<C>(matrix, result, item, team) : 0;
    const bool is_known = matrix.data && is_finite(changes);  // that both are finite
    const bool finite =
        is_known || (in[0].are_finite<C>(item, team) && in[1].are_finite<C>(item, team));
    const bool fits = is_known || step == MatrixStep::kTame || result.are_finite<C>(item, team);
    const bool regular =
        (!info || info[item] == 0) && !(fits && changes > kLostSquares<C>) &&
        !(factors.data && Pivots<C, Team>{in[0], factors, scratch, item, team}.has_lost_one());
    const bool genuine = finite && regular && fits;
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

}  // namespace numguard
