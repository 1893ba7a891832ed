// A thread takes a small matrix, and a block a large one.
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

constexpr int64_t kLargestForOneThread = 64;  // numbers

struct WholeBlock {
  static constexpr int rows = kThreads / kWarp, columns = kWarp, size = kThreads;
  int row, column;

  NG_DEVICE bool leads() const { return row == 0 && column == 0; }
  NG_DEVICE static int rank() { return thread_index(); }
  NG_DEVICE static bool any(bool flag) { return barrier_any(flag); }
  template <class C>
  NG_DEVICE static C sum(C number) {
    return reduce_block(number);
  }
  template <class C>
  NG_DEVICE static C largest(C number) {
    return reduce_block(number, [](C a, C b) { return maximum(a, b); });
  }
};

template <class C, bool kIsLarge>
__global__ void __launch_bounds__(kThreads, 2)
    each_matrix(const __grid_constant__ MatrixJob job, Counter* counts) {
  Tally tally;
  if constexpr (kIsLarge) {
    job.run<C>(block_index(), WholeBlock{thread_index() / kWarp, thread_index() % kWarp}, tally);
  } else {
    const int64_t item = block_index() * kThreads + thread_index();
    if (item < job.count) job.run<C>(item, OneThread{}, tally);
  }
  tally.flush(counts);
}

template <class C>
void launch_matrices(const MatrixJob& job, const Launch& launch) {
  const auto size = [](const Matrices& m) { return m.rows * m.columns; };
  if (larger(size(job.in[0]), size(job.result)) > kLargestForOneThread)
    return start("large matrices", each_matrix<C, true>, job.count, kThreads, launch, job,
                 launch.counts);
  start("matrices", each_matrix<C, false>, ceil_div(job.count, kThreads), kThreads, launch, job,
        launch.counts);
}

}  // namespace

void run(const MatrixJob& job, const Launch& launch) {
  (job.dtype == DType::kFloat64 ? launch_matrices<double> : launch_matrices<float>)(job, launch);
}

}  // namespace numguard::cuda
