// What every rule along one dimension is given.
//
// A rule sees its vector through a `Row`:
//   sum(term), largest(term)  join `term(x, g)` over each element and its incoming gradient
//   write(value)              stores `value(x, g)` for each element, once: it may replace `x`
//   memo(f)                   `f`, with its results kept if there is room
//   all(mask)                 whether it holds for every row that must take the same branch
//   first()                   its first element, for a rule that `kSkipsPadding`
// A row may be lengthened with the rule's `kPadding`, whose gradient is 0, so that must change no
// result, unless the rule has sums leave it out with `kSkipsPadding`. No join may follow a write or
// a count, and there are at most `kJoins` of them, with a `Weighing` as one. `kBackward` says
// whether it reads gradients.
//
// A rule that is `kChoosy` gets in place of `g` whether the user's mask has chosen the element, as
// 1 or 0. Its one gradient for each row is `incoming()`.
#pragma once

#include "core/elementwise.h"

namespace numguard {

enum RowOperand { kRowIn, kRowIncoming, kRowOut, kRowMask, kRowChosen, kRowOperands };

enum class RowRule : uint8_t { kNorm, kNormalize, kSoftmax, kLogSumExp, kVar, kStd, kMean, kSum };

template <class Rule>
constexpr bool kChoosy = false;

// The threads of a CPU among which one long row is split. Each has a job for its own piece.
struct RowTeam {
  int64_t length;
  double* parts;
  double (*add_up)(const RowTeam&, double part);  // waits for every thread's part
};

struct RowJob {
  RowRule rule;
  bool backward, gradient_wanted, saturates;
  DType dtype;
  double order, eps;  // the first is a norm's order, or a variance's correction
  Loop<kRowOperands> rows;
  int64_t length;
  char* data[kRowOperands];
  int64_t step[kRowOperands];  // between elements of a row; 0 for what has one number a row
  const RowTeam* team;

  // Whether the result has a number for each element. If not, it is the value that a rule returns.
  NG_INLINE bool writes_elements() const { return backward || !reduces(); }
  NG_INLINE bool reduces() const {
    return rule != RowRule::kNormalize && rule != RowRule::kSoftmax;
  }
  NG_INLINE bool is_norm() const { return rule <= RowRule::kNormalize; }
};

template <class C>
struct RowOptions {
  Range<C> range;
  C order, eps, length, freedom;
  bool normalizes, takes_root, gradient_wanted, saturates, takes_all;

  NG_INLINE explicit RowOptions(const RowJob& job)
      : range(range_of<C>(job.dtype)),
        order(job.order),
        eps(job.eps),
        length(job.team ? job.team->length : job.length),
        freedom(job.length - job.order),
        normalizes(job.rule == RowRule::kNormalize),
        takes_root(job.rule == RowRule::kStd),
        gradient_wanted(job.gradient_wanted),
        saturates(job.saturates),
        takes_all(!job.data[kRowChosen]) {}
};

// Divides many numbers by one. A back end may specialise it.
template <class V>
struct RowDivisor {
  V by;

  NG_INLINE explicit RowDivisor(V by) : by(by) {}
  NG_INLINE V divide(V x) const { return x / by; }
};

// A `shift` that keeps each weight exp(x - shift) in range, and the total of the weights. That is 0
// for a row of -inf, and NaN for one with a NaN or +inf. A back end may specialise it.
template <class V, class Row>
struct Weighing {
  V shift;

  NG_INLINE explicit Weighing(Row& row) {
    const V peak = row.largest([](V x, V) NG_LAMBDA { return x; });
    shift = select(peak > V(Scalar<V>(-kInfinity)), peak, V(0));
  }

  template <class Weight>
  NG_INLINE V total(Row& row, const Weight& weight) const {
    return row.sum([&](V x, V) NG_LAMBDA { return weight(x); });
  }
};

// Where every incoming gradient of a row is finite, given a sum that any other would have spoilt.
template <class V, class Row>
NG_INLINE Mask<V> incoming_is_finite(Row& row, V weighted_sum) {
  if (NG_LIKELY(row.all(is_finite(weighted_sum)))) return is_finite(weighted_sum);
  return row.sum([](V, V g) NG_LAMBDA { return g * V(0); }) == V(0);
}

// The gradient of what was broadcast. It is finite if every term is.
struct Sum {
  static constexpr double kPadding = 0;
  static constexpr int kJoins = 2;
  static constexpr bool kBackward = false, kSkipsPadding = false;

  template <class V, class Row, class O, class Tally>
  NG_INLINE static Outcome<V> apply(Row& row, const O& options, Tally& tally) {
    const V total = row.sum([](V x, V) NG_LAMBDA { return x; });
    const Mask<V> fits = magnitude(total) < V(options.range.limit);
    if (NG_LIKELY(row.all(fits))) return {total, fits};
    // A partial sum may overflow where the whole does not.
    const V shrunk = row.sum([](V x, V) NG_LAMBDA { return x * V(0x1p-64); });
    const V whole = select(is_finite(total), total, shrunk * V(0x1p64));
    return {saturate(whole, is_finite(shrunk), options.range, tally), fits};
  }
};

}  // namespace numguard
