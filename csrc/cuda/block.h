// What the threads of a block do together. Every thread of the block must make these calls.
#pragma once

#include "cuda/intrinsics.h"

namespace numguard::cuda {

struct Plus {
  template <class T>
  NG_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// Both give the result to every thread, joined in a fixed order.
template <class T, class Join = Plus>
NG_DEVICE T reduce_warp(T value, Join join = {}) {
  NG_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = join(value, exchange_in_warp(value, distance));
  return value;
}

template <class T, class Join = Plus>
NG_DEVICE T reduce_block(T value, Join join = {}) {
  __shared__ T by_warp[kThreads / kWarp];
  value = reduce_warp(value, join);
  if (thread_index() % kWarp == 0) by_warp[thread_index() / kWarp] = value;
  barrier();  // every warp has written
  value = by_warp[0];
  for (int warp = 1; warp < block_size() / kWarp; ++warp) value = join(value, by_warp[warp]);
  barrier();  // every warp has read, so the next call may write
  return value;
}

// Counts in registers. Faults can be half the data, so a block adds to the ledger only once.
struct Tally {
  unsigned count[kReasons] = {};

  NG_INLINE void add(Reason reason, bool happened) { count[reason] += happened; }

  NG_DEVICE void flush(Counter* ledger, int64_t weight = 1) const {
    __shared__ unsigned totals[kReasons];
    const int thread = thread_index();
    unsigned any_count = 0;
    NG_UNROLL
    for (int reason = 0; reason < kReasons; ++reason) any_count |= count[reason];
    if (thread < kReasons) totals[thread] = 0;
    if (!barrier_any(any_count != 0) || !ledger) return;
    NG_UNROLL
    for (int reason = 0; reason < kReasons; ++reason) {
      if (count[reason]) atomic_add(totals + reason, count[reason]);
    }
    barrier();  // every thread has added its counts
    if (thread < kReasons && totals[thread])
      atomic_add(ledger + thread, Counter{totals[thread]} * weight);
  }
};

}  // namespace numguard::cuda
