// One kernel serves every rule for small matrices, in both directions. A thread holds a matrix in
// its registers. Nine numbers make no whole packets, so the block moves those through shared
// memory.
#include "core/small/rules.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

constexpr int kItems = 128;  // of a block, which has as many threads

// For each operand, a bit. What is `packed` is one aligned run of memory.
struct Layouts {
  unsigned present, packed, by_columns;
};

// Moves operand k between memory and a thread's row.
template <class C, class Rule, int k>
struct Mover {
  static constexpr int kCount = Rule::width(k).count(), kSize = Rule::width(k).size;
  static constexpr int kPlace = place_of_operand<Rule>(k);
  static constexpr bool kIsStaged = kCount == 9;
  static constexpr int kTilePackets = kIsStaged ? kItems * kCount * sizeof(C) / 16 : 1;
  static constexpr int kRounds = (kTilePackets + kItems - 1) / kItems;
  using Run = Packet<C, kCount % 4 == 0 && sizeof(C) == 4 ? 4 : kCount % 2 == 0 ? 2 : 1>;

  // Starts the loads, and waits for none.
  NG_DEVICE static void fetch(const SmallOperand& from, Layouts layouts, bool has_item, C* row,
                              Bits* loaded) {
    if (has(layouts.packed) && kIsStaged) {
      for_each_packet(from,
                      [&](int round, int, char* address) { loaded[round] = load<Bits>(address); });
    } else if (has(layouts.packed)) {
      for_each_run(from, row, [](Run& run, char* address) { run = load<Run>(address); });
    } else if (has(layouts.present) && has_item) {
      for_each_number(from, row, [](C& number, char* address) { number = load<C>(address); });
    } else {
      NG_EACH (i, kCount) row[kPlace + i] = 0;
    }
  }

  NG_DEVICE static void stage(const SmallOperand& from, Layouts layouts, const Bits* loaded) {
    if (has(layouts.packed) && kIsStaged)
      for_each_packet(from, [&](int round, int packet, char*) { tile()[packet] = loaded[round]; });
  }

  NG_DEVICE static void take(Layouts layouts, C* row) {
    if (!has(layouts.packed)) return;
    if (kIsStaged)
      NG_EACH (i, kCount) row[kPlace + i] = own_part_of_tile()[i];
    transpose_if(has(layouts.by_columns), row);
  }

  NG_DEVICE static void put(const SmallOperand& to, Layouts layouts, C* row) {
    if (has(layouts.packed)) {
      transpose_if(has(layouts.by_columns), row);
      if (kIsStaged)
        NG_EACH (i, kCount) own_part_of_tile()[i] = row[kPlace + i];
      if (!kIsStaged) for_each_run(to, row, [](Run& run, char* address) { store(address, run); });
    } else if (has(layouts.present)) {
      for_each_number(to, row, [](C& number, char* address) { store(address, number); });
    }
  }

  NG_DEVICE static void flush(const SmallOperand& to, Layouts layouts) {
    if (has(layouts.packed) && kIsStaged)
      for_each_packet(to, [](int, int packet, char* address) { store(address, tile()[packet]); });
  }

  static void describe(const SmallOperand& operand, Layouts& layouts) {
    const int64_t size = sizeof(C);
    const bool is_matrix = Rule::width(k).dims == 2;
    const bool by_rows =
        operand.column_step == size && (!is_matrix || operand.row_step == kSize * size);
    const bool by_columns =
        is_matrix && operand.row_step == size && operand.column_step == kSize * size;
    const bool is_run = operand.stride == kCount * size && is_aligned(operand.data, 16);
    if (!operand.data) return;
    layouts.present |= 1 << k, layouts.by_columns |= by_columns << k;
    layouts.packed |= (is_run && (by_rows || by_columns)) << k;
  }

 private:
  NG_DEVICE static bool has(unsigned bits) { return bits >> k & 1; }
  NG_DEVICE static int64_t item() { return block_index() * kItems + thread_index(); }

  NG_DEVICE static Bits* tile() {
    __shared__ Bits packets[kTilePackets];
    return packets;
  }
  NG_DEVICE static C* own_part_of_tile() {
    return reinterpret_cast<C*>(tile()) + thread_index() * kCount;
  }

  NG_DEVICE static void transpose_if(bool wanted, C* row) {
    if (!wanted) return;
    NG_EACH (i, kCount / kSize)
      NG_EACH (j, kSize) {
        if (j < i) exchange_if(true, row[kPlace + i * kSize + j], row[kPlace + j * kSize + i]);
      }
  }

  template <class Body>
  NG_DEVICE static void for_each_packet(const SmallOperand& operand, Body&& body) {
    char* const start = operand.data + (block_index() * kTilePackets + thread_index()) * 16;
    NG_EACH (round, kRounds) {
      const int packet = round * kItems + thread_index();
      if ((round + 1) * kItems <= kTilePackets || packet < kTilePackets)
        body(round, packet, start + round * kItems * 16);
    }
  }

  template <class Body>
  NG_DEVICE static void for_each_run(const SmallOperand& operand, C* row, Body&& body) {
    char* const start = operand.data + item() * (kCount * sizeof(C));
    NG_EACH (i, kCount / Run::kSize) {
      C* const numbers = row + kPlace + i * Run::kSize;
      Run run;
      NG_EACH (j, Run::kSize) run.item[j] = numbers[j];
      body(run, start + i * sizeof run);
      NG_EACH (j, Run::kSize) numbers[j] = run.item[j];
    }
  }

  template <class Body>
  NG_DEVICE static void for_each_number(const SmallOperand& operand, C* row, Body&& body) {
    char* start = operand.data + item() * operand.stride;
    NG_EACH (i, kCount) {
      body(row[kPlace + i], start + i % kSize * operand.column_step);
      if (i % kSize == kSize - 1) start += operand.row_step;
    }
  }
};

template <class C, class Rule, bool kIsForward, int... k>
__global__ void __launch_bounds__(kItems, sizeof(C) == 8 ? 1 : 4)
    small_matrices(const __grid_constant__ SmallJob job, Layouts read, Layouts written,
                   Counter* counts) {
  constexpr int kResults = place_of_operand<Rule>(Rule::kInputs);
  constexpr int kEnd = place_of_operand<Rule>(Rule::kOperands);
  constexpr bool kStages = (Mover<C, Rule, k>::kIsStaged || ...);
  SmallOptions options = job.options;
  const bool backward = options.backward = !kIsForward && options.backward;
  Tally tally;
  tally.position = block_index() * kItems + thread_index();
  const bool has_item = tally.position < job.count;
  if (block_index() * kItems + kItems > job.count) read.packed = written.packed = 0;

  C row[kEnd];
  Bits loaded[Rule::kOperands][Mover<C, Rule, 0>::kRounds];
  const auto is_input = [](int operand) { return operand < Rule::kInputs; };
  ((is_input(k) || backward ? Mover<C, Rule, k>::fetch(job.read[k], read, has_item, row, loaded[k])
                            : void()),
   ...);
  (Mover<C, Rule, k>::stage(job.read[k], read, loaded[k]), ...);
  if (kStages) barrier();  // the tiles are filled
  if (has_item) {
    (Mover<C, Rule, k>::take(read, row), ...);
    // Asked now, so that the incoming gradients need not keep their registers to the end.
    const bool incoming_finite = backward && are_finite(row + kResults, kEnd - kResults);
    const SmallOutcome<C> outcome = Rule::apply(row, options, tally);
    if (backward) {
      NG_EACH (input, Rule::kInputs) {
        if (!(written.present >> input & 1)) continue;
        finish_small_gradients(row + place_of_operand<Rule>(input), Rule::width(input).count(),
                               incoming_finite, outcome.kept, tally);
      }
      ((is_input(k) ? Mover<C, Rule, k>::put(job.written[k], written, row) : void()), ...);
    } else {
      fill_results(row + kResults, kEnd - kResults, outcome.kept, job.options.fill);
      ((is_input(k) ? void() : Mover<C, Rule, k>::put(job.written[k], written, row)), ...);
      if (job.mask) store(reinterpret_cast<char*>(job.mask + tally.position), outcome.genuine);
    }
  }
  if (kStages) barrier();  // the tiles hold the results
  (Mover<C, Rule, k>::flush(job.written[k], written), ...);
  tally.flush(counts);
}

template <class C, class Rule, int... k>
void launch_rule(const SmallJob& job, const Launch& launch, std::integer_sequence<int, k...>) {
  Layouts read = {}, written = {};
  (Mover<C, Rule, k>::describe(job.read[k], read), ...);
  (Mover<C, Rule, k>::describe(job.written[k], written), ...);
  // A search for three vectors is long, and hides its waits only without backward's registers.
  constexpr bool kSplits = sizeof(C) == 4 && (std::is_same_v<Rule, SmallDecomposition<3, 1>> ||
                                              std::is_same_v<Rule, SmallDecomposition<3, 2>>);
  start("small matrices",
        job.options.backward ? small_matrices<C, Rule, false, k...>
                             : small_matrices<C, Rule, kSplits, k...>,
        ceil_div(job.count, kItems), kItems, launch, job, read, written, launch.counts);
}

}  // namespace

void run(const SmallJob& job, const Launch& launch) {
  SmallRules::for_each([&](auto rule, int place) {
    using Rule = decltype(rule);
    constexpr auto kOperands = std::make_integer_sequence<int, Rule::kOperands>{};
    if (place != job.rule) return;
    job.dtype == DType::kFloat64 ? launch_rule<double, Rule>(job, launch, kOperands)
                                 : launch_rule<float, Rule>(job, launch, kOperands);
  });
}

}  // namespace numguard::cuda
