// What the two kinds of camera kernel share.
#pragma once

#include "cuda/block.h"

namespace numguard::cuda {

// Then a thread takes a whole camera.
NG_INLINE bool has_few_points(const ProjectJob& job) { return job.points < 32 && job.cameras > 1; }

// The most blocks for one camera's gradient. Each pays for a reduction, so they loop instead.
inline int64_t summing_pieces(int64_t cameras) {
  return larger<int64_t>(1024 / larger<int64_t>(cameras, 1), 1);
}

template <class C>
NG_DEVICE void store_block_sums(const C (&sums)[kSlots], const ProjectJob& job, double* totals) {
  __shared__ C by_warp[kThreads / kWarp][kSlots];
  NG_UNROLL
  for (int i = 0; i < kSlots; ++i) {
    const C sum = job.slot_gradients[i].data || i == kIncomingProbe ? reduce_warp(sums[i]) : 0;
    if (thread_index() % kWarp == 0) by_warp[thread_index() / kWarp][i] = sum;
  }
  barrier();  // every warp has written its sums
  for (int i = thread_index(); i < kSlots; i += block_size()) {
    double total = 0;
    for (int warp = 0; warp < block_size() / kWarp; ++warp) total += by_warp[warp][i];
    totals[i] = total;
  }
}

// Takes any job. Returns the number of blocks that share a camera.
int64_t launch_one_by_one(const ProjectJob& job, double* scratch, const Launch& launch);

}  // namespace numguard::cuda
