// Rows of a few numbers, such as the scores of ten classes or the colours of a pixel. A block
// copies a tile of them through shared memory in whole packets, and a thread computes whole rows.
#pragma once

#include <optional>

#include "cuda/block.h"

namespace numguard::cuda {

constexpr int kStagedPackets = 4;  // of each thread
#if __CUDA_ARCH__ == 750
constexpr int kResidentTiles = 4;  // all that its multiprocessor has threads for
#else
constexpr int kResidentTiles = 6;
#endif

// For a result of type T. A 16-bit one cannot show the error of the hardware's own.
template <class T, class C, int N>
NG_DEVICE Lanes<C, N> exponential_for(Lanes<C, N> x) {
  using V = Lanes<C, N>;
  NG_EACH_LANE(V, sizeof(T) == 2 ? rough_exponential(x.lane[i]) : exponential(x.lane[i]));
}

// A tile lies within one run of rows along the innermost dimension of the job's loop.
struct Tiling {
  bool across;  // whether neighbours in memory belong to neighbouring rows, and not to one
  bool packed;
  int row_bits;
  Extent tiles_in_run;
  int64_t tiles;
};

inline std::optional<Tiling> tile_short_rows(const RowJob& job) {
  const int64_t size = float_size(job.dtype), bytes = job.length * size;
  const int64_t run = job.rows.extent[0].size;
  if (bytes > 16 * kStagedPackets || (job.rows.ndim > 1 && run < kThreads)) return {};
  // Rows of whole sectors would meet in the same banks, and do well in registers.
  bool dense = bytes % 32 != 0, across = job.length < 16;
  int64_t low_bits = 0;
  for (int k = 0; k < kRowMask; ++k) {
    if (k == kRowOut ? !job.writes_elements() : k == kRowIncoming && !job.step[k]) continue;
    dense &= job.step[k] == size && job.rows.stride[0][k] == bytes;
    across &= job.rows.stride[0][k] == size;
    low_bits |= reinterpret_cast<intptr_t>(job.data[k]) | (across ? job.step[k] : 0);
    for (int dim = 1; dim < job.rows.ndim; ++dim) low_bits |= job.rows.stride[dim][k];
  }
  if (!dense && !across) return {};
  int rows = kThreads;
  while (rows < 8 * kThreads && 2 * rows * bytes <= 16 * kStagedPackets * kThreads) rows *= 2;
  const int64_t tiles_in_run = ceil_div(run, rows);
  return Tiling{across, low_bits % 16 == 0, static_cast<int>(Extent::of(rows).shift),
                Extent::of(tiles_in_run), job.rows.count / run * tiles_in_run};
}

template <class T, class Rule>
struct ShortRow {
  using V = Lanes<Widened<T>, 1>;
  T *values, *gradients;  // in shared memory; no gradients if a row has just one
  int gap, end;
  V one_gradient;

  // Calls `body(place, result of term)`.
  template <class Term, class Body>
  NG_DEVICE void visit(Term&& term, Body&& body) const {
    int place = 0;
    NG_NO_UNROLL
    do {
      const V g = Rule::kBackward && gradients ? V(widen(gradients[place])) : one_gradient;
      body(place, term(V(widen(values[place])), g).lane[0]);
    } while ((place += gap) < end);
  }

  template <class Term>
  NG_DEVICE V sum(Term&& term) const {
    Widened<T> total = 0;
    visit(term, [&](int, Widened<T> x) { total += x; });
    return V(total);
  }

  template <class Term>
  NG_DEVICE V largest(Term&& term) const {
    Widened<T> peak = -kInfinity;
    visit(term, [&](int, Widened<T> x) { peak = maximum(peak, x); });
    return V(peak);
  }

  template <class Value>
  NG_DEVICE void write(Value&& value) const {
    visit(value, [&](int place, Widened<T> x) { values[place] = narrow<T>(x); });
  }

  NG_DEVICE V first() const { return V(widen(values[0])); }

  template <class Function>
  NG_DEVICE static Function memo(Function function) {
    return function;
  }
  NG_DEVICE static bool all(Flags<1> mask) { return mask.lane[0]; }
  NG_DEVICE static V exponential(V x) { return exponential_for<T>(x); }
};

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads, Rule::kBackward ? 4 : kResidentTiles)
    short_rows(const __grid_constant__ RowJob job, const __grid_constant__ Tiling tiling,
               const __grid_constant__ RowOptions<Widened<T>> options, Counter* counts) {
  using Row = ShortRow<T, Rule>;
  using V = typename Row::V;
  constexpr int N = Packet<T>::kSize;
  __shared__ Bits staged[Rule::kBackward ? 2 : 1][kStagedPackets * kThreads];
  const int thread = thread_index(), length = job.length, tile = 1 << tiling.row_bits;
  const int64_t run = tiling.tiles_in_run.quotient(block_index());
  const int64_t within_run = (block_index() - run * tiling.tiles_in_run.size) * tile;
  const int64_t first = run * job.rows.extent[0].size + within_run;
  const int rows = smaller<int64_t>(tile, job.rows.extent[0].size - within_run);
  int64_t offset[kRowOperands];
  job.rows.locate(first, offset);
  const auto row_at = [&](int k, int row) {
    return job.data[k] + offset[k] + row * job.rows.stride[0][k];
  };
  // Calls `body(i, packet, its address, how many of its numbers exist)` for this thread's packets.
  const auto for_each_packet = [&](int k, auto body) {
    NG_UNROLL
    for (int i = 0; i < kStagedPackets; ++i) {
      const int packet = i * kThreads + thread;
      const int element = tiling.across ? packet * N >> tiling.row_bits : 0;
      const int place = packet * N - element * tile;
      const int live = (tiling.across ? rows : rows * length) - place;
      if (live > 0 && element < length)
        body(i, packet, row_at(k, 0) + element * job.step[k] + place * sizeof(T), live);
    }
  };
  const bool stages_gradients = Rule::kBackward && job.step[kRowIncoming] != 0;
  const auto for_each_input = [&](auto body) {
    body(kRowIn, staged[0]);
    if (stages_gradients) body(kRowIncoming, staged[Rule::kBackward]);
  };
  // Every load is on its way before the first is waited for.
  Bits loaded[2][kStagedPackets];
  for_each_input([&](int k, Bits*) {
    for_each_packet(k, [&](int i, int, char* from, int live) {
      loaded[k][i] = fetch(from, sizeof(T), live, tiling.packed, T{});
    });
  });
  for_each_input([&](int k, Bits* to) {
    for_each_packet(k, [&](int i, int packet, char*, int) { to[packet] = loaded[k][i]; });
  });
  barrier();  // the rows are staged

  Tally tally;
  const int gap = tiling.across ? tile : 1;
  NG_NO_UNROLL
  for (int row = thread; row < rows; row += kThreads) {
    const auto numbers = [&](int k) {
      return reinterpret_cast<T*>(staged[k]) + (tiling.across ? row : row * length);
    };
    Row own = {numbers(0), stages_gradients ? numbers(Rule::kBackward) : nullptr, gap, gap * length,
               V(0)};
    if (Rule::kBackward && !stages_gradients)
      own.one_gradient = V(widen(load<T>(row_at(kRowIncoming, row))));
    tally.position = first + row;
    const auto outcome = Rule::template apply<V>(own, options, tally);
    if (Rule::kBackward) continue;
    if (!job.writes_elements()) store(row_at(kRowOut, row), narrow<T>(outcome.value.lane[0]));
    if (job.data[kRowMask]) store(row_at(kRowMask, row), outcome.genuine.lane[0]);
  }
  if (job.writes_elements()) {
    barrier();  // the results are staged
    for_each_packet(kRowOut, [&](int, int packet, char* to, int live) {
      deposit<T>(to, sizeof(T), live, tiling.packed, staged[0][packet]);
    });
  }
  tally.flush(counts);
}

}  // namespace numguard::cuda
