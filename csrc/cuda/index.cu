// A thread moves one chunk of one row at a time, and tests that row's index itself. A bad index is
// counted and skipped. Nothing asserts or traps, so the context always survives.
#include <type_traits>

#include "cuda/atomics.h"
#include "cuda/block.h"
#include "cuda/chunks.h"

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

// N is the number of loop operands in use, and `chunks` the number of T in a row. Each stage is
// done for all of a thread's chunks before the next, so that their loads are in flight together.
template <class T, Move kMove, int N>
__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ IndexJob job, Extent chunks, Counter* counts) {
  constexpr int kCount = kInFlight<N>;
  const int64_t first = block_index() * kCount * kThreads + thread_index();
  int64_t offset[kCount][N];
  bool exists[kCount], is_counted[kCount];
  int within_fill[kCount];
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const int64_t item = first + i * kThreads, position = chunks.quotient(item);
    const int64_t chunk = item - position * chunks.size, within = chunk * sizeof(T);
    exists[i] = position < job.loop.count, is_counted[i] = within == 0 && position < job.counted;
    job.loop.locate(exists[i] ? position : 0, offset[i]);
    offset[i][kTable] += chunk * kChunk<T, kMove>, offset[i][kFlat] += within,
        within_fill[i] = within;
  }
  Resolved found[kCount];
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) found[i] = job.resolve(offset[i]);
  T values[kCount];
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    found[i].moves &= exists[i];
    if constexpr (kMove == Move::kGather) {
      values[i] = found[i].moves ? load<T>(job.data[kTable] + found[i].offset)
                                 : fill_chunk<T>(job.fill, within_fill[i]);
    } else if (found[i].moves) {
      const char* const place = job.data[kTable] + found[i].offset;
      if constexpr (kMove == Move::kNarrow) {
        values[i] = narrow<T>(load<float>(place));
      } else {
        values[i] = load<T>(kMove == Move::kWiden ? job.in_real_table(place)
                                                  : job.data[kFlat] + offset[i][kFlat]);
      }
    }
  }
  Tally tally;
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (kMove == Move::kGather ? exists[i] : found[i].moves) {
      write<T, kMove>(job,
                      kMove == Move::kGather ? job.data[kFlat] + offset[i][kFlat]
                                             : job.data[kTable] + found[i].offset,
                      values[i]);
    }
    if (NG_LIKELY(!(found[i].bad && is_counted[i]))) continue;
    tally.position = chunks.quotient(first + i * kThreads);
    tally.add(kOutOfBounds, true);
  }
  tally.flush(counts, job.weight);
}

template <int N>
__global__ void __launch_bounds__(kThreads)
    check_indices(const __grid_constant__ IndexJob job, Counter* counts) {
  constexpr int kCount = kInFlight<N>;
  const int64_t first = block_index() * kCount * kThreads + thread_index();
  int64_t offset[kCount][N];
  NG_UNROLL
  for (int i = 0; i < kCount; ++i)
    job.loop.locate(smaller(first + i * kThreads, job.loop.count - 1), offset[i]);
  Resolved found[kCount];
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) found[i] = job.examine(offset[i]);
  Tally tally;
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if ((tally.position = first + i * kThreads) >= job.loop.count) break;
    if (job.data[kMask]) store(job.data[kMask] + offset[i][kMask], found[i].genuine());
    tally.add(kOutOfBounds, found[i].bad);
  }
  tally.flush(counts, job.weight);
}

template <class T, Move kMove, int N = kIndex + 1>
void launch_move(const IndexJob& job, const Launch& launch) {
  const int64_t chunks = job.row_bytes / kChunk<T, kMove>;
  const char* const name = kMove == Move::kGather   ? "read"
                           : kMove == Move::kWiden  ? "widen"
                           : kMove == Move::kNarrow ? "narrow"
                                                    : "write";
  start(name, move_rows<T, kMove, N>, ceil_div(job.loop.count * chunks, kInFlight<N> * kThreads),
        kThreads, launch, job, Extent::of(chunks), launch.counts);
}

template <int N>
void launch_check(const IndexJob& job, const Launch& launch) {
  start("check", check_indices<N>, ceil_div(job.loop.count, kInFlight<N> * kThreads), kThreads,
        launch, job, launch.counts);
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
