// Two kernels serve every elementwise rule: one streams packets, and one takes any layout.
#include "core/rules.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

// With two operands a thread has 32 to 64 bytes in flight: 64 KB an SM, enough to hide HBM latency.
template <class T>
constexpr int kPackets = sizeof(T) == 2 ? 1 : 2;
template <class T>
constexpr int kTile = kThreads * kPackets<T> * Packet<T>::kSize;
constexpr int kStridedTile = 4 * kThreads;

template <class C>
NG_DEVICE C input(const ElementwiseJob& job, int k, int64_t offset) {
  return job.data[k] ? load_float<C>(job.data[k] + offset, job.stored[k])
                     : static_cast<C>(job.constant[k]);
}

template <class Rule, bool kBackward, class C>
NG_DEVICE void do_elements(const ElementwiseJob& job, int64_t begin, int64_t end, Tally& tally) {
  NG_NO_UNROLL
  for (int64_t i = begin + thread_index(); i < end; i += kThreads) {
    int64_t offset[kElementwiseOperands];
    job.loop.locate(i, offset);
    C x[3] = {}, out[2] = {};
    NG_UNROLL
    for (int k = 0; k < 3; ++k) {
      if (reads_input<Rule, kBackward>(k)) x[k] = input<C>(job, kFirstIn + k, offset[kFirstIn + k]);
    }
    apply<Rule, kBackward>(x, out, job.options<C>(), tally);
    NG_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (job.data[k]) store_number(job.data[k] + offset[k], job.stored[k], out[k]);
    }
  }
}

template <class Rule, bool kBackward, class C>
__global__ void __launch_bounds__(kThreads)
    elementwise_strided(const __grid_constant__ ElementwiseJob job, Counter* counts) {
  Tally tally;
  const int64_t begin = block_index() * kStridedTile;
  do_elements<Rule, kBackward, C>(job, begin, smaller(begin + kStridedTile, job.loop.count), tally);
  tally.flush(counts);
}

template <class Rule, bool kBackward, class T>
NG_DEVICE void do_tile(const ElementwiseJob& job, int64_t begin, Tally& tally) {
  using C = Widened<T>;
  using P = Packet<T>;
  const auto first_of = [&](int packet) {
    return begin + (packet * kThreads + thread_index()) * P::kSize;
  };
  P in[3][kPackets<T>] = {};
  C uniform[3] = {};
  bool streams[3] = {};
  NG_UNROLL
  for (int k = 0; k < 3; ++k) {
    if (!reads_input<Rule, kBackward>(k)) continue;
    streams[k] = job.loop.stride[0][kFirstIn + k] != 0;
    if (!streams[k]) uniform[k] = input<C>(job, kFirstIn + k, 0);
    NG_UNROLL
    for (int packet = 0; packet < kPackets<T>; ++packet) {
      if (streams[k])
        in[k][packet] = load<P>(job.data[kFirstIn + k] + first_of(packet) * sizeof(T));
    }
  }
  NG_UNROLL
  for (int packet = 0; packet < kPackets<T>; ++packet) {
    P results[2];
    Packet<bool, P::kSize> mask;
    NG_UNROLL
    for (int i = 0; i < P::kSize; ++i) {
      C x[3], out[2] = {};
      NG_UNROLL
      for (int k = 0; k < 3; ++k) x[k] = streams[k] ? widen(in[k][packet].item[i]) : uniform[k];
      apply<Rule, kBackward>(x, out, job.options<C>(), tally);
      results[0].item[i] = narrow<T>(out[0]), results[1].item[i] = narrow<T>(out[1]);
      mask.item[i] = out[1] != 0;
    }
    const int64_t first = first_of(packet);
    if (job.data[0]) store(job.data[0] + first * sizeof(T), results[0]);
    if (job.data[1] && kBackward) store(job.data[1] + first * sizeof(T), results[1]);
    if (job.data[1] && !kBackward) store(job.data[1] + first, mask);
  }
}

template <class Rule, bool kBackward, class T>
__global__ void __launch_bounds__(kThreads)
    elementwise_stream(const __grid_constant__ ElementwiseJob job, Counter* counts) {
  Tally tally;
  const int64_t begin = block_index() * kTile<T>;
  if (begin + kTile<T> <= job.loop.count) {
    do_tile<Rule, kBackward, T>(job, begin, tally);
  } else {
    do_elements<Rule, kBackward, Widened<T>>(job, begin, job.loop.count, tally);
  }
  tally.flush(counts);
}

// Each operand is one number, or contiguous and aligned in the job's dtype.
bool can_stream(const ElementwiseJob& job) {
  for (int k = 0; k < kElementwiseOperands; ++k) {
    if (!job.data[k] || (k >= kFirstIn && job.loop.is_linear(k, 0))) continue;
    const bool is_mask = k == kSecondOut && !job.backward;
    if (!is_mask && job.stored[k] != job.dtype) return false;
    if (!job.loop.is_linear(k, is_mask ? 1 : float_size(job.dtype)) || !is_aligned(job.data[k], 16))
      return false;
  }
  return true;
}

template <class Rule, bool kBackward>
void launch_rule(const ElementwiseJob& job, const Launch& launch) {
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    const bool streams = can_stream(job);
    const auto kernel = streams ? elementwise_stream<Rule, kBackward, T>
                                : elementwise_strided<Rule, kBackward, Widened<T>>;
    start(kernel, ceil_div(job.loop.count, streams ? kTile<T> : kStridedTile), kThreads, launch,
          job, launch.counts);
  });
}

}  // namespace

void run(const ElementwiseJob& job, const Launch& launch) {
  Rules::for_each([&](auto rule, int place) {
    if (place != job.rule) return;
    using Rule = decltype(rule);
    job.backward ? launch_rule<Rule, true>(job, launch) : launch_rule<Rule, false>(job, launch);
  });
}

}  // namespace numguard::cuda
