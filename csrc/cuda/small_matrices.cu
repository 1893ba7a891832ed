// One kernel serves every rule for small matrices, in both directions. A thread takes a matrix,
// whose row lies in shared memory. The block fills and empties the rows together, a number to a
// thread, so that it reads neighbours whatever the strides are.
#include "core/small/rules.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

template <class C>
constexpr int kItems = sizeof(C) == 8 ? 64 : 128;  // of a block, which has as many threads

// A thread's share of one operand: the same number of every few matrices.
template <class C, class Rule, int k>
struct Share {
  static constexpr Width kWidth = Rule::width(k);
  static constexpr int kCount = kWidth.count(), kSize = kWidth.size;
  static constexpr int kAtOnce = kItems<C> / kCount, kRounds = (kItems<C> + kAtOnce - 1) / kAtOnce;
  C numbers[kRounds];

  // Calls `body(round, the address in memory, the place among the rows)`.
  template <int kPitch, class Body>
  NG_DEVICE static void for_each(const SmallOperand& operand, int items, Body&& body) {
    const unsigned thread = thread_index(), item = thread / kCount, i = thread - item * kCount;
    if (item >= kAtOnce) items = 0;
    char* address = operand.data + (block_index() * kItems<C> + item) * operand.stride +
                    i / kSize * operand.row_step + i % kSize * operand.column_step;
    const int place = item * kPitch + place_of_operand<Rule>(k) + i, left = items - item;
    NG_EACH (round, kRounds) {
      if (round * kAtOnce < left) body(round, address, place + round * kAtOnce * kPitch);
      address += kAtOnce * operand.stride;
    }
  }
};

template <class C, class Rule, int... k>
NG_DEVICE void run_block(const SmallJob& job, Counter* counts, std::integer_sequence<int, k...>) {
  constexpr int kResults = place_of_operand<Rule>(Rule::kInputs);
  constexpr int kEnd = place_of_operand<Rule>(Rule::kOperands);
  constexpr int kPitch = kEnd | 1;  // odd, which keeps a warp off the same banks
  __shared__ C rows[kItems<C> * kPitch];
  C* const row = rows + thread_index() * kPitch;
  const int64_t first = block_index() * kItems<C>;
  const int items = smaller<int64_t>(kItems<C>, job.count - first);
  const bool backward = job.options.backward;

  // Every load is on its way before the first is waited for.
  const auto fetch = [&](int place, auto& share) {
    if (!job.read[place].data) return;
    share.template for_each<kPitch>(job.read[place], items, [&](int round, char* from, int) {
      share.numbers[round] = load<C>(from);
    });
  };
  const auto stage = [&](int place, const auto& share) {
    if (job.read[place].data) {
      share.template for_each<kPitch>(job.read[place], items, [&](int round, char*, int to) {
        rows[to] = share.numbers[round];
      });
    } else if (backward) {
      NG_EACH (i, share.kCount) row[place_of_operand<Rule>(place) + i] = 0;
    }
  };
  [&](auto... shares) { (fetch(k, shares), ...), (stage(k, shares), ...); }(Share<C, Rule, k>{}...);
  barrier();  // the rows are staged

  Tally tally;
  if (thread_index() < items) {
    tally.position = first + thread_index();
    const SmallOutcome<C> outcome = Rule::apply(row, job.options, tally);
    if (backward) {
      NG_EACH (input, Rule::kInputs) {
        if (!job.written[input].data) continue;
        finish_small_gradients(row + place_of_operand<Rule>(input), Rule::width(input).count(),
                               row + kResults, kEnd - kResults, outcome.kept, tally);
      }
    } else {
      fill_results(row, kResults, kEnd, outcome.kept, job.options.fill);
      if (job.mask) store(reinterpret_cast<char*>(job.mask + tally.position), outcome.genuine);
    }
  }
  barrier();  // the results are staged
  const auto write = [&](int place, auto share) {
    if (!job.written[place].data) return;
    share.template for_each<kPitch>(job.written[place], items,
                                    [&](int, char* to, int from) { store(to, rows[from]); });
  };
  (write(k, Share<C, Rule, k>{}), ...);
  tally.flush(counts);
}

template <class C, class Rule>
__global__ void __launch_bounds__(kItems<C>, sizeof(C) == 8 ? 1 : 5)
    small_matrices(const __grid_constant__ SmallJob job, Counter* counts) {
  run_block<C, Rule>(job, counts, std::make_integer_sequence<int, Rule::kOperands>{});
}

template <class C, class Rule>
void launch_rule(const SmallJob& job, const Launch& launch) {
  start("small matrices", small_matrices<C, Rule>, ceil_div(job.count, kItems<C>), kItems<C>,
        launch, job, launch.counts);
}

}  // namespace

void run(const SmallJob& job, const Launch& launch) {
  SmallRules::for_each([&](auto rule, int place) {
    using Rule = decltype(rule);
    if (place != job.rule) return;
    (job.dtype == DType::kFloat64 ? launch_rule<double, Rule> : launch_rule<float, Rule>)(job,
                                                                                          launch);
  });
}

}  // namespace numguard::cuda
