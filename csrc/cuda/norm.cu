// A row belongs to one thread, one warp or one block. Later passes over it hit the cache.
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

// Sums restart this often, so that rounding does not build up along a long row.
constexpr int kSumBlock = 64;

template <class T, int kCount>
struct Row {
  using C = Widened<T>;
  using P = Packet<T, kCount>;
  const NormJob& job;
  int64_t offset[kNormOperands];
  int lane, width;

  NG_DEVICE char* address(int k, int64_t i) const {
    return job.data[k] + offset[k] + i * job.step[k];
  }

  // Calls `body(j, element, incoming gradient)` for the packet that starts at element `i`.
  template <class Body>
  NG_DEVICE void visit(int64_t i, Body&& body) const {
    const P x = load<P>(address(kNormIn, i));
    P g = {};
    const bool one_gradient = job.step[kNormIncoming] == 0;
    if (job.backward && one_gradient) g.item[0] = at<T>(address(kNormIncoming, 0));
    if (job.backward && !one_gradient) g = load<P>(address(kNormIncoming, i));
    NG_UNROLL
    for (int j = 0; j < kCount; ++j)
      body(j, widen(x.item[j]), widen(one_gradient ? g.item[0] : g.item[j]));
  }

  template <class Term>
  NG_DEVICE C sum(Term&& term) const {
    C total = 0;
    for (int64_t i = lane * kCount; i < job.length;) {
      C block = 0;
      for (int n = 0; n < kSumBlock && i < job.length; ++n, i += width * kCount) {
        visit(i, [&](int, C x, C g) { block += term(x, g); });
      }
      total += block;
    }
    return width == 1 ? total : width == kWarp ? reduce_warp(total) : reduce_block(total);
  }

  template <class Value>
  NG_DEVICE void write(Tally&, Value&& value) const {
    for (int64_t i = lane * kCount; i < job.length; i += width * kCount) {
      P out;
      visit(i, [&](int j, C x, C g) { out.item[j] = narrow<T>(value(x, g)); });
      store(address(kNormOut, i), out);
    }
  }

  NG_DEVICE bool first_lane(bool flag) const { return flag && lane == 0; }
};

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads)
    norm_rows(const __grid_constant__ NormJob job, int width_bits, Counter* counts) {
  Tally tally;
  const int64_t index = (block_index() * kThreads + thread_index()) >> width_bits;
  if (index < job.rows.count) {
    Row<T, kCount> row{job, {}, thread_index() & ((1 << width_bits) - 1), 1 << width_bits};
    job.rows.locate(index, row.offset);
    bool genuine;
    const auto norm = apply_norm<Widened<T>>(job, row, genuine, tally);
    if (row.lane == 0 && !job.normalize && !job.backward)
      at<T>(row.address(kNormOut, 0)) = narrow<T>(norm);
    if (row.lane == 0 && job.data[kNormMask]) at<bool>(row.address(kNormMask, 0)) = genuine;
  }
  tally.flush(counts);
}

bool rows_are_packets(const NormJob& job) {
  const int size = float_size(job.dtype);
  int64_t low_bits = job.length * size;
  for (int k = 0; k < kNormMask; ++k) {
    if (k != kNormIn && job.step[k] == 0) continue;
    if (job.step[k] != size) return false;
    low_bits |= reinterpret_cast<intptr_t>(job.data[k]);
    for (int dim = 0; dim < job.rows.ndim; ++dim) low_bits |= job.rows.stride[dim][k];
  }
  return low_bits % 16 == 0;
}

}  // namespace

void run(const NormJob& job, const Launch& launch) {
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    const bool packets = rows_are_packets(job);
    const int64_t steps = packets ? job.length / Packet<T>::kSize : job.length;
    const bool rows_are_adjacent =
        job.rows.stride[0][kNormIn] == sizeof(T) && job.rows.count >= 8 * kThreads;
    const int width_bits = steps < 16 || rows_are_adjacent ? 0 : steps < 512 ? 5 : 8;
    const auto kernel = packets ? norm_rows<T, Packet<T>::kSize> : norm_rows<T, 1>;
    start(kernel, ceil_div(job.rows.count << width_bits, kThreads), kThreads, launch, job,
          width_bits, launch.counts);
  });
}

}  // namespace numguard::cuda
