// A thread moves one chunk of one row at a time, and tests that row's index itself. A bad index is
// counted and skipped. Nothing asserts or traps, so the context always survives.
#include <type_traits>

#include "cuda/block.h"
#include "cuda/chunks.h"

namespace numguard::cuda {
namespace {

constexpr int kInFlight = 4;
constexpr int kTile = kInFlight * kThreads;

template <class T, Move kMove>
NG_DEVICE void write_to_table(char* address, T value) {
  using Bits = typename Word<sizeof(T)>::Type;
  if constexpr (kMove == Move::kAssign) {
    store(address, value);
  } else if constexpr (kMove == Move::kSum && std::is_floating_point_v<T>) {
    atomic_add(&at<T>(address), value);
  } else if constexpr (kMove == Move::kSum && sizeof(T) >= 4) {
    atomic_add(&at<Bits>(address), bit_cast<Bits>(value));
  } else {
    for (Bits held = at<Bits>(address);;) {
      const Bits wanted = bit_cast<Bits>(combine<kMove>(bit_cast<T>(held), value));
      const Bits seen = compare_and_swap(&at<Bits>(address), held, wanted);
      if (seen == held) return;
      held = seen;
    }
  }
}

// N is the number of loop operands in use, and `chunks` the number of T in a row.
template <class T, Move kMove, int N>
__global__ void __launch_bounds__(kThreads)
    move_rows(const __grid_constant__ IndexJob job, Extent chunks, Counter* counts) {
  Tally tally;
  T values[kInFlight] = {};
  char* targets[kInFlight] = {};
  NG_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t item = block_index() * kTile + i * kThreads + thread_index();
    const int64_t position = chunks.quotient(item),
                  within = (item - position * chunks.size) * sizeof(T);
    if (position >= job.loop.count) continue;
    int64_t offset[N];
    job.loop.locate(position, offset);
    const Resolved found = job.resolve(offset);
    tally.add(kOutOfBounds, found.bad && within == 0);
    char* const table = job.data[kTable] + found.offset + within;
    char* const flat = job.data[kFlat] + offset[kFlat] + within;
    if constexpr (kMove == Move::kGather) {
      values[i] = found.moves ? load<T>(table) : fill_chunk<T>(job.fill, within);
      targets[i] = flat;
    } else if (found.moves) {
      values[i] = load<T>(flat);
      targets[i] = table;
    }
  }
  NG_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    if (targets[i])
      write_to_table<T, kMove == Move::kGather ? Move::kAssign : kMove>(targets[i], values[i]);
  }
  tally.flush(job.weight ? counts : nullptr, job.weight);
}

__global__ void __launch_bounds__(kThreads)
    check_indices(const __grid_constant__ IndexJob job, Counter* counts) {
  Tally tally;
  NG_UNROLL
  for (int i = 0; i < kInFlight; ++i) {
    const int64_t position = block_index() * kTile + i * kThreads + thread_index();
    if (position >= job.loop.count) continue;
    int64_t offset[kIndexOperands];
    job.loop.locate(position, offset);
    tally.add(kOutOfBounds, job.check(offset));
  }
  tally.flush(counts, job.weight);
}

template <class T, Move kMove, int N = kIndex + 1>
void launch_move(const IndexJob& job, const Launch& launch) {
  const int64_t chunks = job.row_bytes / sizeof(T);
  start(move_rows<T, kMove, N>, ceil_div(job.loop.count * chunks, kTile), kThreads, launch, job,
        Extent::of(chunks), launch.counts);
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
  if (job.indices > 1) return job.move == Move::kSum && is_arithmetic_float(job.dtype);
  return job.move == Move::kAssign || job.item_size > 1;
}

void run(const IndexJob& job, const Launch& launch) {
  if (job.move == Move::kCheck) {
    return start(check_indices, ceil_div(job.loop.count, kTile), kThreads, launch, job,
                 launch.counts);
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
      if constexpr (kMove == Move::kSum && !std::is_integral_v<T>) {
        if (job.indices > 1) return launch_move<T, kMove, kIndexOperands>(job, launch);
      }
      launch_move<T, kMove>(job, launch);
    }
  });
}

}  // namespace numguard::cuda
