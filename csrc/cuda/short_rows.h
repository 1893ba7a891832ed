// Rows of at most one packet, such as the scores of a few classes. A block copies its rows through
// shared memory in whole packets, and a thread works on four of them at once.
#pragma once

#include "cuda/block.h"

namespace numguard::cuda {

constexpr int kShortRowsInThread = 4, kShortRowsInBlock = kShortRowsInThread * kThreads;

// For a result of type T. A 16-bit one cannot show the error of the hardware's own.
template <class T, class C, int N>
NG_DEVICE Lanes<C, N> exponential_for(Lanes<C, N> x) {
  using V = Lanes<C, N>;
  NG_EACH_LANE(V, sizeof(T) == 2 ? rough_exponential(x.lane[i]) : exponential(x.lane[i]));
}

inline bool rows_are_short(const RowJob& job) {
  const int64_t size = float_size(job.dtype), bytes = job.length * size;
  const auto is_dense = [&](int k) {
    return job.step[k] == size && job.rows.stride[0][k] == bytes && is_aligned(job.data[k], 16);
  };
  return bytes <= 16 && job.rows.ndim == 1 && is_dense(kRowIn) &&
         (!job.writes_elements() || is_dense(kRowOut)) &&
         (job.step[kRowIncoming] == 0 || is_dense(kRowIncoming));
}

template <class T, class Rule>
struct ShortRows {
  static constexpr int N = kShortRowsInThread;
  using V = Lanes<Widened<T>, N>;
  T *values, *gradients;  // in shared memory; no gradients if a row has just one
  int length, start[N], live;
  V one_gradient;

  template <class Term>
  NG_DEVICE V visit(int element, Term&& term) const {
    V x, g = one_gradient;
    NG_UNROLL
    for (int i = 0; i < N; ++i) {
      x.lane[i] = widen(values[start[i] + element]);
      if (Rule::kBackward && gradients) g.lane[i] = widen(gradients[start[i] + element]);
    }
    return term(x, g);
  }

  template <class Term>
  NG_DEVICE V sum(Term&& term) const {
    V total(0);
    NG_NO_UNROLL
    for (int element = 0; element < length; ++element) total = total + visit(element, term);
    return total;
  }

  template <class Term>
  NG_DEVICE V largest(Term&& term) const {
    V peak(-kInfinity);
    NG_NO_UNROLL
    for (int element = 0; element < length; ++element) {
      const V x = visit(element, term);
      peak = select(x > peak, x, peak);
    }
    return peak;
  }

  template <class Value>
  NG_DEVICE void write(Value&& value) const {
    NG_NO_UNROLL
    for (int element = 0; element < length; ++element) {
      const V result = visit(element, value);
      NG_UNROLL
      for (int i = 0; i < N; ++i) {
        if (i < live) values[start[i] + element] = narrow<T>(result.lane[i]);
      }
    }
  }

  template <class Function>
  NG_DEVICE static Function memo(Function function) {
    return function;
  }
  NG_DEVICE static bool all(Flags<N> mask) { return !any(!mask); }
  NG_DEVICE static V exponential(V x) { return exponential_for<T>(x); }
};

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads)
    short_rows(const __grid_constant__ RowJob job,
               const __grid_constant__ RowOptions<Widened<T>> options, Counter* counts) {
  using P = Packet<T>;
  using Rows = ShortRows<T, Rule>;
  constexpr int N = Rows::N;
  __shared__ Bits staged[Rule::kBackward ? 2 : 1][kShortRowsInBlock];
  const int thread = thread_index(), length = job.length;
  const int64_t first = block_index() * kShortRowsInBlock;
  const int rows = smaller<int64_t>(kShortRowsInBlock, job.rows.count - first);
  const auto row_at = [&](int k, int row) {
    return job.data[k] + (first + row) * job.rows.stride[0][k];
  };
  // Calls `body(i, packet, how many of its numbers exist)` for this thread's packets.
  const auto for_each_packet = [&](auto body) {
    NG_UNROLL
    for (int i = 0; i < N; ++i) {
      const int packet = i * kThreads + thread, live = rows * length - packet * P::kSize;
      if (live > 0) body(i, packet, live);
    }
  };
  const bool stages_gradients = Rule::kBackward && job.step[kRowIncoming] != 0;
  Bits loaded[2][N];
  for_each_packet([&](int i, int packet, int live) {
    NG_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (k == kRowIn || stages_gradients)
        loaded[k][i] = fetch(row_at(k, 0) + 16 * packet, sizeof(T), live, true, T{});
    }
  });
  for_each_packet([&](int i, int packet, int) {
    staged[0][packet] = loaded[kRowIn][i];
    if (stages_gradients) staged[Rule::kBackward][packet] = loaded[kRowIncoming][i];
  });
  barrier();  // the rows are staged

  Tally tally;
  if (thread < rows) {
    const auto numbers = [&](int k) { return reinterpret_cast<T*>(staged[k]); };
    Rows own = {numbers(0), stages_gradients ? numbers(Rule::kBackward) : nullptr, length, {}, 0,
                {}};
    tally.lanes = own.live = (rows - thread + kThreads - 1) / kThreads;
    tally.position = first + thread, tally.lane_step = kThreads;
    NG_UNROLL
    for (int i = 0; i < N; ++i) {
      const int row = thread + (i < own.live ? i * kThreads : 0);
      own.start[i] = row * length;
      if (Rule::kBackward && !stages_gradients)
        own.one_gradient.lane[i] = widen(load<T>(row_at(kRowIncoming, row)));
    }
    const auto outcome = Rule::template apply<typename Rows::V>(own, options, tally);
    NG_UNROLL
    for (int i = 0; i < N; ++i) {
      if (Rule::kBackward || i >= own.live) break;
      if (!job.writes_elements())
        store(row_at(kRowOut, thread + i * kThreads), narrow<T>(outcome.value.lane[i]));
      if (job.data[kRowMask])
        store(row_at(kRowMask, thread + i * kThreads), outcome.genuine.lane[i]);
    }
  }
  if (job.writes_elements()) {
    barrier();  // the results are staged
    for_each_packet([&](int, int packet, int live) {
      deposit<T>(row_at(kRowOut, 0) + 16 * packet, sizeof(T), live, true, staged[0][packet]);
    });
  }
  tally.flush(counts);
}

}  // namespace numguard::cuda
