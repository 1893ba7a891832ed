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

// What a pass over a matrix finds, or over one thread's places in it.
template <class C>
struct Survey {
  Changes<C> changes;
  Cancellation<C> cancellation;
  bool bad_input, bad_result, tied;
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
  Matrices factors, scratch;   // L and U of in[0], if `result` solves it; and two rows
  bool is_inverse;             // whether `result` is the inverse of in[0], transposed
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
    const C largest = largest_value<C>(item);
    bool tied = false;
    NG_NO_UNROLL
    for (int64_t i = team.rank; i < values.columns - !needs_no_zero; i += team.size) {
      const C next = i + 1 < values.columns ? values.at<C>(item, 0, i + 1) : 0;
      tied |= are_tied(values.at<C>(item, 0, i), next, largest);
    }
    return tied;
  }

  template <class C, class Team>
  NG_INLINE Pivots<C, Team> pivots(int64_t item, const Team& team) const {
    return {in[0], factors, scratch, item, team};
  }

  // Of this thread's places. It writes nothing.
  template <class C, class Team>
  NG_INLINE Survey<C> survey(int64_t item, const Team& team) const {
    Survey<C> found = {};
    if (is_inverse) {
      found.changes.add(in[0], result, item, team);
      if (NG_LIKELY(is_finite(found.changes.squares))) return found;  // as both then are
    }
    found.bad_result = step != MatrixStep::kTame && result.has_nonfinite<C>(item, team);
    if (step == MatrixStep::kFinish && team.is_whole && !team.any(found.bad_result)) return found;
    NG_NO_UNROLL
    for (int k = 0; k < 2 && in[k].data; ++k) found.bad_input |= in[k].has_nonfinite<C>(item, team);
    if (values.data) found.tied = has_ties<C>(item, team);
    if (factors.data) found.cancellation = pivots<C>(item, team).worst();
    return found;
  }

  // Returns whether the result is genuine.
  template <class C, class Team, class Tally>
  NG_INLINE bool judge(int64_t item, const Team& team, const Survey<C>& found, Tally& tally) const {
    const bool regular = !found.bad_input && (!info || info[item] == 0) &&
                         !(is_inverse && !found.bad_result && found.changes.lose(result.rows)) &&
                         !(factors.data && pivots<C>(item, team).has_lost_one(found.cancellation));
    const bool genuine = regular && !found.bad_result;
    if (team.rank > 0 || step == MatrixStep::kTame) return genuine;
    if (verdicts) verdicts[item] = genuine;
    if (mask) mask[item] = genuine;
    if (NG_LIKELY(genuine && !found.tied)) return true;
    blame(true, tally)
        .when(found.bad_input, kNonfiniteInput)
        .when(!regular, kZeroDenominator)
        .when(genuine, kDomain)
        .otherwise(kOverflow);
    return genuine;
  }

  // Given the survey of the whole matrix.
  template <class C, class Team, class Tally>
  NG_INLINE void repair(int64_t item, const Team& team, const Survey<C>& found,
                        Tally& tally) const {
    tally.position = item;
    const bool finishes = step == MatrixStep::kFinish;
    const bool passes = finishes ? !verdicts || verdicts[item] : judge(item, team, found, tally);
    if (NG_LIKELY(passes && !found.bad_result)) return;
    const Range<C> range = range_of<C>(dtype);
    const C replacement = finishes ? 0 : fill;
    result.for_each<C>(item, team, [&](C& x) NG_LAMBDA {
      x = passes ? saturate(x, !found.bad_input, range, tally) : replacement;
    });
  }

  template <class C>
  NG_INLINE void couple(int64_t item, int64_t i, int64_t j, C largest) const {
    const auto skew = [&](const Matrices& m) NG_LAMBDA {
      return m.data ? (m.at<C>(item, i, j) - m.at<C>(item, j, i)) / 2 : 0;
    };
    const C a = values.at<C>(item, 0, j), b = values.at<C>(item, 0, i);
    const C left = skew(in[0]), right = skew(in[1]);
    // A dropped term still passes on an incoming NaN.
    C x = are_tied(a, b, largest) ? left * 0 + right * 0 : (left + right) / (a - b);
    if (in[1].data && !are_tied(a, -b, largest)) x += (left - right) / (a + b);
    result.at<C>(item, i, j) = i == j ? by_values.at<C>(item, 0, i) : x;
    if (i == j && reciprocals.data)
      reciprocals.at<C>(item, 0, i) = are_tied(a, C(0), largest) ? 0 : 1 / a;
  }

  template <class C, class Tally>
  NG_INLINE void run(int64_t item, OneThread team, Tally& tally) const {
    if (step != MatrixStep::kCouple) return repair(item, team, survey<C>(item, team), tally);
    const C largest = largest_value<C>(item);
    for (int64_t i = 0; i < result.rows; ++i) {
      for (int64_t j = 0; j < result.columns; ++j) couple(item, i, j, largest);
    }
  }
};

}  // namespace numguard
