// One loop serves every rule for small matrices. A lane is a matrix. Only the arithmetic is
// compiled for each rule, since it takes far longer than the moves around it.
#include "core/small/rules.h"
#include "cpu/isa/interleave.h"
#include "cpu/isa/loops.h"

namespace numguard::cpu::NG_ISA {
namespace {

// Moves one operand between memory and its part of the row.
template <class C>
class Mover {
  using V = Pack<C>;
  static constexpr DType kType = sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32;

 public:
  Mover() = default;
  Mover(const SmallOperand& operand, Width width)
      : data_(operand.data), stride_(operand.stride), count_(width.count()) {
    const int64_t size = sizeof(C);
    unsigned filled = 0;
    for (int i = 0; i < count_; ++i) {
      within_[i] = i / width.size * operand.row_step + i % width.size * operand.column_step;
      if (within_[i] >= 0 && within_[i] < count_ * size) filled |= 1u << within_[i] / size;
    }
    is_dense_ = count_ > 1 && stride_ == count_ * size && filled == (1u << count_) - 1;
  }

  __attribute__((noinline)) void read(int64_t item, int64_t lanes, V* to) const {
    const char* const from = data_ + item * stride_;
    if (is_dense_ && lanes == V::kLanes) {
      with_count([&](auto count) NG_LAMBDA {
        V stored[count];
        load_rows<count>(from, kType, stored);
        NG_EACH (i, count.value) to[i] = stored[place(i)];
      });
    } else {
      for (int i = 0; i < count_; ++i)
        to[i] = load_place<C>(from + within_[i], kType, stride_, lanes);
    }
  }

  __attribute__((noinline)) void write(int64_t item, int64_t lanes, const V* from) const {
    char* const to = data_ + item * stride_;
    if (is_dense_ && lanes == V::kLanes) {
      with_count([&](auto count) NG_LAMBDA {
        V stored[count];
        NG_EACH (i, count.value) stored[place(i)] = from[i];
        store_rows<count>(stored, to, kType);
      });
    } else {
      for (int i = 0; i < count_; ++i) store_lanes(from[i], to + within_[i], kType, stride_, lanes);
    }
  }

 private:
  char* data_;
  int64_t stride_, within_[kLargestSmall * kLargestSmall];
  int count_;
  bool is_dense_;  // the numbers of neighbours follow one another, each's in any order

  NG_INLINE size_t place(int i) const { return within_[i] / sizeof(C); }

  template <class Body>
  NG_INLINE void with_count(Body&& body) const {
    if (count_ == 2) return body(std::integral_constant<int, 2>{});
    if (count_ == 3) return body(std::integral_constant<int, 3>{});
    if (count_ == 4) return body(std::integral_constant<int, 4>{});
    if (count_ == 9) return body(std::integral_constant<int, 9>{});
    body(std::integral_constant<int, 16>{});
  }
};

template <class C, class Rule>
SmallOutcome<Pack<C>> apply_rule(Pack<C>* row, const SmallOptions& options, Tally& tally) {
  return Rule::apply(row, options, tally);
}

template <class C>
void run(const SmallJob& job, Span span, Counts& counts) {
  using V = Pack<C>;
  SmallOutcome<V> (*apply)(V*, const SmallOptions&, Tally&) = nullptr;
  int inputs = 0, operands = 0, places[kSmallOperands + 1] = {};
  Width widths[kSmallOperands];
  SmallRules::for_each([&](auto rule, int place) {
    if (place != job.rule) return;
    apply = apply_rule<C, decltype(rule)>, inputs = rule.kInputs, operands = rule.kOperands;
    for (int k = 0; k < operands; ++k) widths[k] = rule.width(k);
  });
  Mover<C> readers[kSmallOperands], writers[kSmallOperands];
  for (int k = 0; k < operands; ++k) {
    readers[k] = {job.read[k], widths[k]}, writers[k] = {job.written[k], widths[k]};
    places[k + 1] = places[k] + widths[k].count();
  }
  const bool backward = job.options.backward;
  const int results = places[inputs], end = places[operands];
  V row[kLongestRow];
  for (int i = 0; i < end; ++i) row[i] = V(0);  // for a gradient that is left out
  Tally tally;
  for (int64_t item = span.begin; item < span.end; item += V::kLanes) {
    const int64_t lanes = smaller<int64_t>(V::kLanes, span.end - item);
    tally.use_lanes(lanes), tally.position = item;
    for (int k = 0; k < operands; ++k) {
      if (job.read[k].data) readers[k].read(item, lanes, row + places[k]);
    }
    const SmallOutcome<V> outcome = apply(row, job.options, tally);
    if (!backward) fill_results(row + results, end - results, outcome.kept, job.options.fill);
    for (int k = 0; k < operands; ++k) {
      if (!job.written[k].data) continue;
      // The first test spares a healthy pack the look at its incoming gradients.
      if (backward && !all(outcome.kept && are_finite(row + places[k], widths[k].count()))) {
        finish_small_gradients(row + places[k], widths[k].count(),
                               are_finite(row + results, end - results), outcome.kept, tally);
      }
      writers[k].write(item, lanes, row + places[k]);
    }
    if (job.mask) store_mask(outcome.genuine, reinterpret_cast<char*>(job.mask + item), 1, lanes);
  }
  counts.join(tally.counts);
}

}  // namespace

void small_matrices(const SmallJob& job, Span span, Counts& counts) {
  (job.dtype == DType::kFloat64 ? run<double> : run<float>)(job, span, counts);
}

}  // namespace numguard::cpu::NG_ISA
