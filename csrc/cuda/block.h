// What the threads of a block do together. Every thread of the block must make these calls.
#pragma once

#include "cuda/lanes.h"

namespace numguard::cuda {

struct Plus {
  template <class T>
  NG_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  NG_DEVICE Counter operator()(Counter a, Counter b) const { return larger(a, b); }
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
  Counter first = 0;
  // Of what a rule is working on: where it starts, and how many of its lanes hold real data.
  int64_t position = 0;
  int lanes = 1, lane_step = 1;

  NG_DEVICE void add(Reason reason, bool happened) { add(reason, Flags<1>{{happened}}); }

  template <int N>
  NG_DEVICE void add(Reason reason, Flags<N> happened) {
    const unsigned bits = happened.bits() & ((1 << larger(smaller(lanes, N), 0)) - 1);
    count[reason] += N == 1 ? bits : count_bits(bits);
    if (reason == kSaturatedGradient || !bits) return;  // its error names no element
    first =
        larger<Counter>(first, kLastIndex - position - (N == 1 ? 0 : lowest_bit(bits) * lane_step));
  }

  // `sink` is a Counts. Each position stands for `weight` of the caller's.
  NG_DEVICE void flush(Counter* sink, int64_t weight = 1) const {
    __shared__ unsigned totals[kReasons];
    __shared__ Counter block_first;
    const int thread = thread_index();
    unsigned any_count = 0;
    NG_UNROLL
    for (int reason = 0; reason < kReasons; ++reason) any_count |= count[reason];
    if (!barrier_any(any_count != 0) || !sink) return;
    if (thread < kReasons) totals[thread] = 0;
    if (thread == kReasons) block_first = 0;
    const Counter warp_first = reduce_warp(first, Larger{});
    barrier();  // the totals are cleared
    NG_UNROLL
    for (int reason = 0; reason < kReasons; ++reason) {
      if (count[reason]) atomic_add(totals + reason, count[reason]);
    }
    if (thread % kWarp == 0 && warp_first) atomic_max(&block_first, warp_first);
    barrier();  // every thread has added its counts
    if (thread < kReasons && totals[thread])
      atomic_add(sink + thread, Counter{totals[thread]} * weight);
    if (thread == kReasons && block_first)
      atomic_max(sink + kReasons, kLastIndex - (kLastIndex - block_first) * weight);
  }
};

}  // namespace numguard::cuda
