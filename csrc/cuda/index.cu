// A thread moves one chunk of one row at a time, and tests that row's index itself. A bad index is
// counted and skipped. Nothing asserts or traps, so the context always survives.
#include <type_traits>

#include "cuda/atomics.h"
#include "cuda/block.h"
#include "cuda/chunks.h"
#include "cuda/walk.h"

namespace numguard::cuda {
namespace {

template <int N>
constexpr int kInFlight = N == kIndex + 1 ? 4 : 2;

// The bytes of one chunk of the table.
template <class T, Move kMove>
constexpr int kChunk = is_wide(kMove) ? sizeof(float) : sizeof(T);

template <class T, Move kMove>
NG_DEVICE void write(const IndexJob& job, char* address, T value) {
  if constexpr (kMove == Move::kGather || kMove == Move::kAssign) {
    store(address, value);
  } else if constexpr (kMove == Move::kWiden) {
    store(address, widen(value));
  } else if constexpr (kMove == Move::kNarrow) {
    store(job.in_real_table(address), value);
  } else if constexpr (kMove == Move::kSum || kMove == Move::kWideSum) {
    add_number(address, widen(value));
  } else {
    atomic_update<T>(address, [&](T held) { return combine<kMove>(held, value); });
  }
}

// A thread's steps, and what their indices say. N is the number of the job's operands in use.
template <int N>
struct Steps {
  static constexpr int kCount = kInFlight<N>;
  const IndexJob& job;
  const Walk<N + 1>& walk;
  const uint32_t first = block_index() * kCount * kThreads + thread_index();
  int offset[kCount][N + 1];
  int64_t in_table[kCount];
  unsigned skipped = 0, bad = 0;  // a bit for each

  NG_DEVICE Steps(const IndexJob& job, const Walk<N + 1>& walk) : job(job), walk(walk) {
    walk.locate(first, offset);
  }

  NG_DEVICE bool exists(int i) const { return first + i * kThreads < walk.count; }
  NG_DEVICE bool moves(int i) const { return exists(i) && !(skipped >> i & 1); }
  NG_DEVICE int number(int i) const { return offset[i][N]; }
  NG_DEVICE char* address(int i, int operand) const {
    return job.data[operand] + offset[i][operand];
  }
  NG_DEVICE char* place(int i) const { return address(i, kTable) + in_table[i]; }

  // `size(i, k)` bounds index k of step i. The whole rule runs only beside an index that needs it.
  template <class Size>
  NG_DEVICE void resolve(Size&& size) {
    const auto for_each_index = [&](auto&& body) {
      NG_UNROLL
      for (int k = 0; k < N - kIndex; ++k) {
        if (k == 0 || k < job.indices) body(k);
      }
    };
    int64_t values[kCount][N - kIndex];
    NG_UNROLL
    for (int i = 0; i < kCount; ++i)
      for_each_index([&](int k) { values[i][k] = job.index(k, offset[i][kIndex + k]); });
    bool is_plain = !job.rule.has_padding || job.rule.padding < 0;
    NG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      in_table[i] = 0;
      for_each_index([&](int k) {
        const uint64_t value = values[i][k];
        is_plain &= value < static_cast<uint64_t>(size(i, k));
        in_table[i] += value * job.table_stride[k];
      });
    }
    if (NG_LIKELY(is_plain)) return;
    NG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      Resolved found = {0, true, false};
      for_each_index(
          [&](int k) { found.include(values[i][k], size(i, k), job.table_stride[k], job.rule); });
      in_table[i] = found.offset, skipped |= !found.moves << i,
      bad |= (found.bad && exists(i)) << i;
    }
  }

  // Only the first of a row's `chunks` counts, and only in the first `counted` rows.
  NG_DEVICE void count(int64_t start, const Extent& chunks, int64_t counted,
                       Counter* counts) const {
    Tally tally;
    NG_NO_UNROLL
    for (unsigned left = bad; left; left &= left - 1) {
      int step = 0;
      NG_UNROLL
      for (int i = kCount - 1; i >= 0; --i) step = left >> i & 1 ? number(i) : step;
      tally.position = chunks.quotient(start + step);
      tally.add(kOutOfBounds,
                tally.position * chunks.size == start + step && tally.position < counted);
    }
    tally.flush(counts, job.weight);
  }
};

// `chunks` is the number of T in a row, and `start` the number of the walk's first step. Each stage
// is done for all of a thread's chunks before the next, so that their loads are in flight together.
template <class T, Move kMove, int N>
__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ IndexJob job, const __grid_constant__ Walk<N + 1> walk,
              int64_t start, Extent chunks, Counter* counts) {
  constexpr int kCount = kInFlight<N>;
  constexpr bool kReadsFlat =
      kMove != Move::kGather && kMove != Move::kWiden && kMove != Move::kNarrow;
  Steps<N> steps(job, walk);
  T values[kCount];
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (kReadsFlat && steps.exists(i)) values[i] = load<T>(steps.address(i, kFlat));
  }
  steps.resolve([&](int, int k) { return job.size[k]; });
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kMove == Move::kGather) {
      values[i] = steps.moves(i) ? load<T>(steps.place(i))
                                 : fill_chunk<T>(job.fill, (start + steps.number(i)) * sizeof(T));
    } else if constexpr (kMove == Move::kNarrow) {
      if (steps.moves(i)) values[i] = narrow<T>(load<float>(steps.place(i)));
    } else if constexpr (kMove == Move::kWiden) {
      if (steps.moves(i)) values[i] = load<T>(job.in_real_table(steps.place(i)));
    }
  }
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (kMove == Move::kGather ? steps.exists(i) : steps.moves(i))
      write<T, kMove>(job, kMove == Move::kGather ? steps.address(i, kFlat) : steps.place(i),
                      values[i]);
  }
  if (job.counted) steps.count(start, chunks, job.counted, counts);
}

template <int N>
__global__ void __launch_bounds__(kThreads)
    check_indices(const __grid_constant__ IndexJob job, const __grid_constant__ Walk<N + 1> walk,
                  int64_t start, Extent chunks, Counter* counts) {
  Steps<N> steps(job, walk);
  steps.resolve([&](int i, int k) {
    if (k > 0 || !job.data[kSizes]) return job.size[k];
    return larger<int64_t>(at<int64_t>(steps.address(i, kSizes)), 0);
  });
  NG_UNROLL
  for (int i = 0; i < steps.kCount; ++i) {
    if (job.data[kMask] && steps.exists(i))
      store(steps.address(i, kMask), !((steps.skipped | steps.bad) >> i & 1));
  }
  steps.count(start, chunks, job.loop.count, counts);
}

template <int N>
using Kernel = void (*)(IndexJob, Walk<N + 1>, int64_t, Extent, Counter*);

// A row has `chunks`, which take these bytes in the table and in the flat tensor.
template <int N>
void launch_walks(const char* name, Kernel<N> kernel, const IndexJob& job, const Launch& launch,
                  int64_t chunks = 1, int table_bytes = 0, int flat_bytes = 0) {
  const int64_t along_row[N] = {table_bytes, flat_bytes};
  Space<N + 1> space;
  space.add(chunks, along_row), space.add(job.loop);
  space.for_each_walk([&](const Walk<N + 1>& walk, const int64_t* offset) {
    IndexJob piece = job;
    for (int k = 0; k < N; ++k) piece.data[k] += offset[k];
    start(name, kernel, ceil_div(walk.count, kInFlight<N> * kThreads), kThreads, launch, piece,
          walk, offset[N], Extent::of(chunks), launch.counts);
  });
}

template <class T, Move kMove, int N = kIndex + 1>
void launch_move(const IndexJob& job, const Launch& launch) {
  const char* const name = kMove == Move::kGather   ? "read"
                           : kMove == Move::kWiden  ? "widen"
                           : kMove == Move::kNarrow ? "narrow"
                                                    : "write";
  launch_walks<N>(name, move_rows<T, kMove, N>, job, launch, job.row_bytes / kChunk<T, kMove>,
                  kChunk<T, kMove>, sizeof(T));
}

template <int N>
void launch_check(const IndexJob& job, const Launch& launch) {
  launch_walks<N>("check", check_indices<N>, job, launch);
}

int chunk_bytes(const IndexJob& job) {
  int64_t low_bits = job.row_bytes;
  for (int k = 0; k < job.indices; ++k) low_bits |= job.table_stride[k];
  for (const int k : {kTable, kFlat}) {
    low_bits |= reinterpret_cast<intptr_t>(job.data[k]);
    for (int dim = 0; dim < job.loop.ndim; ++dim) low_bits |= job.loop.stride[dim][k];
  }
  return widest_chunk(low_bits);
}

}  // namespace

// There is no atomic on one byte, and one on its whole word would touch memory outside the tensor.
bool can_run(const IndexJob& job) {
  if (job.move == Move::kCheck || job.move == Move::kGather) return true;
  if (job.indices > 1)
    return is_wide(job.move) || (job.move == Move::kSum && is_arithmetic_float(job.dtype));
  return job.move == Move::kAssign || job.item_size > 1;
}

void run(const IndexJob& job, const Launch& launch) {
  if (job.move == Move::kCheck) {
    return job.indices == 1 ? launch_check<kIndex + 1>(job, launch)
                            : launch_check<kIndexOperands>(job, launch);
  }
  if (job.move == Move::kGather || job.move == Move::kAssign) {
    return with_chunk_type(chunk_bytes(job), [&](auto chunk) {
      using T = decltype(chunk);
      if (job.move == Move::kAssign) return launch_move<T, Move::kAssign>(job, launch);
      job.indices == 1 ? launch_move<T, Move::kGather>(job, launch)
                       : launch_move<T, Move::kGather, kIndexOperands>(job, launch);
    });
  }
  with_reduction(job.move, job.dtype, [&](auto element, auto tag) {
    using T = decltype(element);
    constexpr Move kMove = decltype(tag)::kMove;
    if constexpr (sizeof(T) > 1) {
      // Several indices write only as the gradient of a read, which is a sum.
      if constexpr (is_wide(kMove) || (kMove == Move::kSum && !std::is_integral_v<T>)) {
        if (job.indices > 1) return launch_move<T, kMove, kIndexOperands>(job, launch);
      }
      launch_move<T, kMove>(job, launch);
    }
  });
}

}  // namespace numguard::cuda
