// Two kernels serve every elementwise rule. One streams packets into contiguous results, and can
// find a broadcast input's element in 32 bits, or widen a 16-bit input beside a float32 one. The
// other takes any layout and any mix of dtypes.
#include "core/rules.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

// A thread has two packets of each operand in flight: over 32 KB an SM, which hides HBM latency.
template <class T>
constexpr int kTile = 2 * kThreads * Packet<T>::kSize;
constexpr int kStridedTile = 4 * kThreads;
constexpr int kBroadcastDims = 3;
// Rows of a gradient up to this long are added up from shared memory, one by each thread.
constexpr int kLongestSummedRow = 16;

// As Extent, below 2^31.
struct SmallExtent {
  uint32_t magic, shift;

  static SmallExtent of(int64_t size) {
    const int shift = Extent::of(size).shift;
    return {uint32_t((((uint64_t{1} << shift) - size) << 32) / size + 1), uint32_t(shift)};
  }
  NG_DEVICE uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * magic >> 32) + n) >> shift;
  }
};

template <class C>
struct Stream {
  struct Input {
    const char* data;  // null for a constant
    C constant;
    DType stored;
    int64_t step;                  // within a packet
    bool packed, linear, streams;  // the last is both
    // Element n lies at the sum of these times n and its quotients.
    uint32_t weight[kBroadcastDims];
  };
  int64_t count;
  char* out[2];
  Input in[3];
  Options<C> options;
  SmallExtent extent[kBroadcastDims - 1];
  bool packets_stay_in_rows;
  bool widens;   // whether any input has 16 bits, where the result has 32
  bool sums[2];  // whether a gradient is added up along the rows
  int tile, row, rows_in_tile;

  NG_DEVICE const char* address(const Input& input, uint32_t n) const {
    const uint32_t row = extent[0].quotient(n), plane = extent[1].quotient(row);
    return input.data +
           int32_t(n * input.weight[0] + row * input.weight[1] + plane * input.weight[2]);
  }
};

// Any input, at any place of the job.
template <class T, bool kBroadcasts, class C>
NG_DEVICE Bits read(const Stream<C>& job, int k, int64_t first, int live) {
  const auto& input = job.in[k];
  if (!input.data || live <= 0) return repeated(narrow<T>(input.constant));
  const char* from = input.data + first * input.step;
  if (kBroadcasts && !input.linear) {
    if (!job.packets_stay_in_rows) {
      return packet_of<T>([&](int i) {
        return load<T>(job.address(input, uint32_t(first) + smaller(i, live - 1)));
      });
    }
    from = job.address(input, first);
  }
  return input.step ? fetch(from, input.step, live, input.packed, T{}) : repeated(load<T>(from));
}

// As many 16-bit numbers as a packet holds floats, in its first half.
NG_DEVICE Bits read_narrow(const Stream<float>& job, int k, int64_t first, int live) {
  const auto& input = job.in[k];
  if (!NG_LIKELY(input.packed && input.linear && live >= 4))
    return read<Half, true>(job, k, first, smaller(live, 4));
  const auto half = load<Packet<uint32_t, 2>>(input.data + first * sizeof(Half));
  return {{half.item[0], half.item[1]}};
}

NG_DEVICE Bits widened(Bits bits, DType stored) {
  const auto x =
      stored == DType::kFloat16 ? widen_packet<Half>(bits) : widen_packet<BFloat16>(bits);
  return packet_of<float>([&](int i) { return x.lane[i]; });
}

// Keeps a rule on its fast path, with no branch, and learns whether that was right.
struct Hope {
  bool held = true;

  template <class Mask>
  NG_DEVICE friend bool holds(Mask mask, Hope& hope) {
    return hope.held &= all(mask), true;
  }
  template <class Mask>
  NG_DEVICE void add(Reason, Mask) {}
};

template <class C>
struct SharedRow {
  const C* terms;
  int length;

  template <class Term>
  NG_INLINE C sum(Term&& term) const {
    C total = 0;
    NG_NO_UNROLL
    for (int i = 0; i < length; ++i) total += term(terms[i], C(0));
    return total;
  }
  NG_INLINE static bool all(bool mask) { return mask; }
};

template <class Rule, bool kBackward, class T, bool kBroadcasts>
struct Packets {
  using C = Widened<T>;
  static constexpr int N = Packet<T>::kSize;
  static constexpr bool kSums = kBackward && kBroadcasts, kIndexes = std::is_same_v<Rule, ToIndex>;
  const Stream<C>& job;
  C* terms;  // of this packet, for the gradient that is summed
  int64_t first;

  template <class V, class Read>
  NG_DEVICE void take_inputs(V (&x)[3], Read&& read) const {
    NG_UNROLL
    for (int k = 0; k < 3; ++k) {
      if (!reads_input<Rule, kBackward>(k)) continue;
      // A number beside 16-bit data has been rounded already, if it is to be.
      x[k] = Rule::kInputs == 2 && sizeof(T) == 2 && k < 2 && !job.in[k].data
                 ? V(job.in[k].constant)
                 : read(k);
    }
  }

  // Computes a whole packet and tests it once. Returns false, having written nothing, at a fault.
  NG_DEVICE bool try_whole(const Bits (&in)[3]) const {
    LanesOf<T> x[3], out[2];
    take_inputs(x, [&](int k) { return widen_packet<T>(in[k]); });
    Hope hope;
    apply<Rule, kBackward>(x, out, job.options, hope);
    if (!NG_LIKELY(hope.held)) return false;
    NG_UNROLL
    for (int k = 0; k < (kBackward ? Rule::kInputs : 1); ++k) {
      if constexpr (kIndexes) {
        NG_UNROLL
        for (int i = 0; i < N; i += 2)
          store(job.out[0] + 8 * (first + i),
                Packet<int64_t>{{int64_t(out[0].lane[i]), int64_t(out[0].lane[i + 1])}});
      } else if (kSums && job.sums[k]) {
        NG_UNROLL
        for (int i = 0; i < N; ++i) terms[i] = out[k].lane[i];
      } else if (!kBackward || job.out[k]) {
        store(job.out[k] + first * sizeof(T), narrow_packet<T>(out[k]));
      }
    }
    using Mask = typename Word<N>::Type;
    if (!kBackward && job.out[1]) store(job.out[1] + first, static_cast<Mask>(0x0101010101010101));
    return true;
  }

  // Takes the first `live` numbers through the whole rule, one by one.
  NG_DEVICE void repair(Bits (&in)[3], int live, Tally& tally) const {
    Bits results[2] = {};
    NG_NO_UNROLL
    for (int i = 0; i < N; ++i) {
      Lanes<C, 1> x[3], out[2] = {};
      take_inputs(x, [&](int k) { return Lanes<C, 1>(widen(rotate(in[k], T{}))); });
      tally.position = first + i, tally.lanes = i < live;
      apply<Rule, kBackward>(x, out, job.options, tally);
      NG_UNROLL
      for (int k = 0; k < 2; ++k) {
        rotate(results[k], narrow<T>(out[k].lane[0]));
        if (kSums && job.sums[k]) terms[i] = out[k].lane[0];
      }
      if (kIndexes && i < live) store(job.out[0] + 8 * (first + i), int64_t(out[0].lane[0]));
      if (!kBackward && job.out[1] && i < live) store(job.out[1] + first + i, out[1].lane[0] != 0);
    }
    NG_UNROLL
    for (int k = 0; k < (kBackward ? Rule::kInputs : !kIndexes); ++k) {
      if (job.out[k] && !(kSums && job.sums[k]))
        deposit<T>(job.out[k] + first * sizeof(T), sizeof(T), live, true, results[k]);
    }
  }
};

template <class Rule, bool kBackward, class T, bool kBroadcasts>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 || kBackward ? 2 : 3)
    elementwise_stream(const __grid_constant__ Stream<Widened<T>> job, Counter* counts) {
  using C = Widened<T>;
  using Work = Packets<Rule, kBackward, T, kBroadcasts>;
  constexpr int N = Work::N;
  constexpr bool kSums = Work::kSums, kWidens = kBroadcasts && std::is_same_v<T, float>;
  __shared__ C terms[kSums ? kTile<T> : 1];
  const int tile = kSums ? job.tile : kTile<T>, own = thread_index() * N;
  const int64_t begin = block_index() * tile;
  const int count = smaller<int64_t>(tile, job.count - begin);

  Bits now[3], next[3];
  NG_UNROLL
  for (int k = 0; k < 3; ++k) {
    if (!reads_input<Rule, kBackward>(k)) continue;
    if (NG_LIKELY(job.in[k].streams && count == kTile<T>)) {
      const char* const from = job.in[k].data + (begin + own) * sizeof(T);
      now[k] = load<Bits>(from), next[k] = load<Bits>(from + 16 * kThreads);
    } else {
      const auto from = [&](int local) {
        if constexpr (kWidens) {
          if (job.in[k].stored != DType::kFloat32)
            return read_narrow(job, k, begin + local, count - local);
        }
        return read<T, kBroadcasts>(job, k, begin + local, count - local);
      };
      now[k] = from(own), next[k] = from(own + kThreads * N);
    }
  }
  if (kWidens && job.widens) {  // only now, since it waits for the loads
    NG_UNROLL
    for (int k = 0; k < 3; ++k) {
      const DType stored = job.in[k].stored;
      if (reads_input<Rule, kBackward>(k) && stored != DType::kFloat32)
        now[k] = widened(now[k], stored), next[k] = widened(next[k], stored);
    }
  }
  Tally tally;
  // Not unrolled, so that the rule's code is there once.
  NG_NO_UNROLL
  for (int local = own; local < count; local += kThreads * N) {
    const Work work = {job, terms + (kSums ? local : 0), begin + local};
    if (!NG_LIKELY(count - local >= N && work.try_whole(now)))
      work.repair(now, count - local, tally);
    NG_UNROLL
    for (int k = 0; k < 3; ++k) now[k] = next[k];
  }
  if (kSums && job.row) {
    barrier();  // the tile's terms are there
    tally.lanes = 1;
    char* const sums =
        (job.sums[1] ? job.out[1] : job.out[0]) + block_index() * job.rows_in_tile * sizeof(T);
    for (int i = thread_index(); i * job.row < count; i += kThreads) {
      SharedRow<C> row{terms + i * job.row, job.row};
      store(sums + i * sizeof(T), narrow<T>(Sum::apply<C>(row, job.options, tally).value));
    }
  }
  tally.flush(counts);
}

template <class Rule, bool kBackward, class C>
__global__ void __launch_bounds__(kThreads, 2)
    elementwise_strided(const __grid_constant__ ElementwiseJob job, Counter* counts) {
  Tally tally;
  const int64_t begin = block_index() * kStridedTile;
  const int64_t end = smaller(begin + kStridedTile, job.loop.count);
  NG_NO_UNROLL
  for (int64_t i = begin + thread_index(); i < end; i += kThreads) {
    int64_t offset[kElementwiseOperands];
    job.loop.locate(tally.position = i, offset);
    Lanes<C, 1> x[3] = {}, out[2] = {};
    NG_UNROLL
    for (int k = kFirstIn; k < kElementwiseOperands; ++k) {
      if (!reads_input<Rule, kBackward>(k - kFirstIn)) continue;
      x[k - kFirstIn].lane[0] = job.data[k] ? load_float<C>(job.data[k] + offset[k], job.stored[k])
                                            : static_cast<C>(job.constant[k]);
    }
    apply<Rule, kBackward>(x, out, job.options<C>(), tally);
    NG_UNROLL
    for (int k = 0; k < 2; ++k) {
      if (job.data[k]) store_number(job.data[k] + offset[k], job.stored[k], out[k].lane[0]);
    }
  }
  tally.flush(counts);
}

enum class Kernel { kStream, kBroadcast, kStrided };

// Whether an operand's elements are evenly spaced.
bool is_linear(const ElementwiseJob& job, int k) {
  return job.loop.is_linear(k, job.loop.stride[0][k]);
}

Kernel choose(const ElementwiseJob& job, int inputs) {
  const auto& loop = job.loop;
  bool broadcasts = job.summed >= 0,
       is_small = loop.ndim <= kBroadcastDims && loop.count <= INT32_MAX;
  for (int k = 0; k < kElementwiseOperands; ++k) {
    if (!job.data[k]) continue;
    if (is_float(job.stored[k]) && job.stored[k] != job.dtype) {
      if (k < kFirstIn || job.dtype != DType::kFloat32 || float_size(job.stored[k]) != 2)
        return Kernel::kStrided;
      broadcasts = true;
    }
    if (k == job.summed) continue;
    if (k < kFirstIn &&
        !(loop.is_linear(k, number_size(job.stored[k])) && is_aligned(job.data[k], 16)))
      return Kernel::kStrided;
    if (is_linear(job, k)) continue;
    broadcasts = true;
    int64_t reach = 0;
    for (int dim = 0; dim < loop.ndim; ++dim)
      reach += std::abs(loop.stride[dim][k]) * loop.extent[dim].size;
    is_small &= reach <= INT32_MAX;
  }
  return !broadcasts              ? Kernel::kStream
         : is_small && inputs > 1 ? Kernel::kBroadcast
                                  : Kernel::kStrided;
}

template <class T>
Stream<Widened<T>> plan_stream(const ElementwiseJob& job) {
  constexpr int N = Packet<T>::kSize;
  const auto& loop = job.loop;
  Stream<Widened<T>> stream = {};
  stream.count = loop.count, stream.options = job.options<Widened<T>>();
  stream.out[0] = job.data[0], stream.out[1] = job.data[1];
  int64_t size[kBroadcastDims];
  for (int dim = 0; dim < kBroadcastDims; ++dim)
    size[dim] = dim < loop.ndim ? loop.extent[dim].size : 1;
  for (int dim = 0; loop.ndim > 1 && dim + 1 < kBroadcastDims; ++dim)
    stream.extent[dim] = SmallExtent::of(smaller<int64_t>(size[dim], INT32_MAX));
  stream.packets_stay_in_rows = size[0] % N == 0;
  for (int k = kFirstIn; k < kElementwiseOperands; ++k) {
    auto& input = stream.in[k - kFirstIn];
    input.data = job.data[k], input.constant = job.constant[k];
    input.step = loop.stride[0][k], input.linear = is_linear(job, k);
    input.stored = input.data ? job.stored[k] : job.dtype;
    const bool is_narrow = input.stored != job.dtype;
    stream.widens |= is_narrow;
    input.packed = input.step == float_size(input.stored) && is_aligned(input.data, 16);
    input.streams = input.packed && input.linear && !is_narrow, input.weight[0] = input.step;
    for (int dim = 1; !input.linear && dim < kBroadcastDims; ++dim) {
      input.weight[dim] = loop.stride[dim][k] - size[dim - 1] * loop.stride[dim - 1][k];
      input.packed &= loop.stride[dim][k] % 16 == 0;
    }
  }
  stream.tile = kTile<T>;
  if (job.summed >= 0) {  // a tile then holds whole rows, and whole packets
    stream.sums[job.summed] = true, stream.row = size[0],
    stream.rows_in_tile = kTile<T> / (stream.row * N) * N;
    stream.tile = stream.row * stream.rows_in_tile;
  }
  return stream;
}

template <class Rule, bool kBackward>
void launch_rule(const ElementwiseJob& job, const Launch& launch) {
  const Kernel kernel = choose(job, Rule::kInputs);
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    if (kernel == Kernel::kStrided) {
      return start("strided", elementwise_strided<Rule, kBackward, Widened<T>>,
                   ceil_div(job.loop.count, kStridedTile), kThreads, launch, job, launch.counts);
    }
    // Only the cheapest rules notice the registers that broadcasting takes.
    constexpr bool kBinary = Rule::kInputs > 1;
    constexpr bool kLean = std::is_same_v<Rule, Div> || (std::is_same_v<Rule, Pow> && !kBackward);
    const bool streams = kernel == Kernel::kStream;
    const auto stream = plan_stream<T>(job);
    start(streams ? "stream" : "broadcast", streams ? elementwise_stream < Rule, kBackward, T,
          kBinary && !kLean > : elementwise_stream<Rule, kBackward, T, kBinary>,
          ceil_div(stream.count, stream.tile), kThreads, launch, stream, launch.counts);
  });
}

}  // namespace

bool can_sum(const ElementwiseJob& job) {
  const auto& loop = job.loop;
  // Then the sums lie in the order of the rows.
  int64_t step = float_size(job.dtype);
  for (int dim = 1; dim < loop.ndim; step *= loop.extent[dim++].size) {
    if (loop.stride[dim][job.summed] != step) return false;
  }
  return loop.stride[0][job.summed] == 0 && loop.extent[0].size <= kLongestSummedRow &&
         choose(job, 2) == Kernel::kBroadcast;
}

void run(const ElementwiseJob& job, const Launch& launch) {
  Rules::for_each([&](auto rule, int place) {
    if (place != job.rule) return;
    using Rule = decltype(rule);
    if constexpr (!std::is_same_v<Rule, ToIndex>) {
      if (job.backward) return launch_rule<Rule, true>(job, launch);
    }
    launch_rule<Rule, false>(job, launch);
  });
}

}  // namespace numguard::cuda
