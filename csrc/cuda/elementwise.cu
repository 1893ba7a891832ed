// Two kernels serve every elementwise rule. One streams packets into contiguous results. It can
// find a broadcast input's element in 32 bits and add up its gradient along rows, and widen a
// 16-bit input beside a float32 one and round its gradient. The other takes any layout and mix of
// dtypes.
#include <numeric>

#include "core/rules.h"
#include "cuda/block.h"
#include "cuda/hope.h"
#include "cuda/rough_power.h"
#include "cuda/walk.h"

namespace numguard::cuda {
namespace {

// A thread has two packets of each operand in flight: over 32 KB an SM, which hides HBM latency.
template <class T>
constexpr int kTile = 2 * kThreads * Packet<T>::kSize;
constexpr int kStridedTile = 4 * kThreads;
constexpr int kBroadcastDims = 3;
// A row of a gradient is added up by as many threads of a warp as leave each this many terms.
constexpr int kTermsPerThread = 8;

// The layouts whose whole packets are read the short way.
enum Source { kOther, kPacked, kPackedNarrow, kOneNumberEach };
// A float32 gradient may be stored in 16 bits, and one that is summed goes to shared memory first.
enum Sink { kNowhere, kAsComputed, kAsHalf, kAsBFloat16, kTerms };

template <class C>
struct Stream {
  struct Input {
    const char* data;  // null for a constant
    C constant;
    DType stored;
    Source source;
    int64_t step;  // within a packet
    bool packed, linear;
    // Element n lies at the sum of these times n and its quotients.
    uint32_t weight[kBroadcastDims];
  };
  struct Output {
    char* data;
    Sink sink;
    Range<C> range;  // of the sink
  };
  int64_t count;
  Output out[2], sums;
  Input in[3];
  Options<C> options;
  SmallExtent extent[kBroadcastDims - 1];
  bool packets_stay_in_rows;
  bool widens;  // whether any input has 16 bits, where the result has 32
  int tile, row, rows_in_tile;
  int team_shift;  // 2 to this power of threads add up a row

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
  if (live <= 0) return {};
  const char* const from = input.data + first * input.step;
  return packet_of<Half>([&](int i) {
    if (i >= 4) return Half{};
    i = smaller(i, live - 1);
    return load<Half>(input.linear ? from + i * input.step
                                   : job.address(input, uint32_t(first) + i));
  });
}

NG_DEVICE Bits widened(Bits bits, DType stored) {
  const auto x =
      stored == DType::kFloat16 ? widen_packet<Half>(bits) : widen_packet<BFloat16>(bits);
  return packet_of<float>([&](int i) { return x.lane[i]; });
}

// Reads this thread's two packets of each input, from the `count` elements at `begin`.
template <class Rule, bool kBackward, class T, bool kBroadcasts, class C>
NG_DEVICE void read_tile(const Stream<C>& job, int64_t begin, int count, Bits (&now)[3],
                         Bits (&next)[3]) {
  constexpr int N = Packet<T>::kSize, kApart = kThreads * N;
  constexpr bool kWidens = kBroadcasts && std::is_same_v<T, float>;
  const int own = thread_index() * N;
  const int64_t first = begin + own;
  constexpr bool kSums = kBackward && kBroadcasts;  // whose tiles are seldom full
  const bool is_whole = kSums ? count % N == 0 : count == kTile<T>;
  const auto read_both = [&](auto& one, auto& other, auto&& read) {
    if (!kSums || own < count) one = read(0);
    if (!kSums || own + kApart < count) other = read(kApart);
  };
  // A broadcast input waits for its loads. That is mostly input 1, so it comes last.
  NG_UNROLL
  for (int turn = 0; turn < 3; ++turn) {
    const int k = (turn + 2) % 3;
    if (!reads_input<Rule, kBackward>(k)) continue;
    const auto& input = job.in[k];
    if (NG_LIKELY(is_whole && input.source == kPacked)) {
      const char* const from = input.data + first * sizeof(T);
      read_both(now[k], next[k], [&](int i) { return load<Bits>(from + i * sizeof(T)); });
    } else if (kWidens && is_whole && input.source == kPackedNarrow) {
      read_both(now[k], next[k], [&](int i) {
        const auto half = load<Packet<uint32_t, 2>>(input.data + (first + i) * sizeof(Half));
        return Bits{{half.item[0], half.item[1]}};
      });
    } else if (kBroadcasts && k == 1 && is_whole && input.source == kOneNumberEach) {
      T one = {}, other = {};
      read_both(one, other, [&](int i) { return load<T>(job.address(input, first + i)); });
      now[k] = repeated(one), next[k] = repeated(other);
    } else {
      const auto any = [&](int i) {
        if constexpr (kWidens) {
          if (input.stored != DType::kFloat32)
            return read_narrow(job, k, first + i, count - own - i);
        }
        return read<T, kBroadcasts>(job, k, first + i, count - own - i);
      };
      now[k] = any(0), next[k] = any(kApart);
    }
  }
  if constexpr (kWidens) {
    if (!job.widens) return;
    NG_UNROLL
    for (int k = 0; k < 3; ++k) {
      const DType stored = job.in[k].stored;
      if (reads_input<Rule, kBackward>(k) && stored != DType::kFloat32)
        now[k] = widened(now[k], stored), next[k] = widened(next[k], stored);
    }
  }
}

// Only division has kernels that round a float32 gradient to 16 bits.
template <class Rule, bool kBackward, class T>
constexpr bool kCanNarrow = std::is_same_v<Rule, Div> && kBackward && std::is_same_v<T, float>;

NG_DEVICE bool is_narrow(Sink sink) { return sink == kAsHalf || sink == kAsBFloat16; }

NG_DEVICE void store_narrow(char* to, int64_t place, Sink sink, float x) {
  store(to + place * sizeof(Half),
        sink == kAsHalf ? narrow<Half>(x).bits : narrow<BFloat16>(x).bits);
}

// A row in shared memory, for a team of neighbouring threads. Their whole warp makes each call.
template <class C>
struct SharedRow {
  const C *first, *end;  // this thread's first term, and the row's end
  int team;

  template <class Term>
  NG_DEVICE C sum(Term&& term) const {
    C total = 0;
    NG_NO_UNROLL
    for (const C* each = first; each < end; each += team) total += term(*each, C(0));
    NG_UNROLL
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance == team) break;
      total += exchange_in_warp(total, distance);
    }
    return total;
  }
  NG_DEVICE static bool all(bool mask) { return all_in_warp(mask); }
};

// Adds up each row of the tile's `count` terms.
template <class T, bool kNarrows, class C>
NG_DEVICE void sum_rows(const Stream<C>& job, const C* terms, int count, Tally& tally) {
  const int team = 1 << job.team_shift, member = thread_index() & (team - 1);
  int i = thread_index() >> job.team_shift;
  NG_NO_UNROLL
  for (; !all_in_warp(i * job.row >= count); i += kThreads >> job.team_shift) {
    SharedRow<C> row{terms + i * job.row + member, terms + smaller((i + 1) * job.row, count), team};
    tally.lanes = member == 0 && row.first < row.end;
    const C sum = Sum::apply<C>(row, job.sums, tally).value;
    const uint32_t place = block_index() * job.rows_in_tile + i;
    if (!tally.lanes) continue;
    if (kNarrows && is_narrow(job.sums.sink)) {
      store_narrow(job.sums.data, place, job.sums.sink, sum);
    } else {
      store(job.sums.data + place * sizeof(T), narrow<T>(sum));
    }
  }
}

template <class Rule, bool kBackward, class T, bool kBroadcasts>
struct Packets {
  using C = Widened<T>;
  static constexpr int N = Packet<T>::kSize;
  static constexpr bool kSums = kBackward && kBroadcasts, kIndexes = std::is_same_v<Rule, ToIndex>;
  static constexpr bool kNarrows = kBroadcasts && kCanNarrow<Rule, kBackward, T>;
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

  template <class V, class Tally>
  NG_DEVICE void compute(const V (&x)[3], V (&out)[2], const Options<C>& options,
                         Tally& tally) const {
    apply<Rule, kBackward>(x, out, options, tally);
    NG_UNROLL
    for (int k = 0; k < (kNarrows ? 2 : 0); ++k)
      out[k] = saturate(out[k], is_finite(out[k]), job.out[k].range, tally);
  }

  // Computes a whole packet and tests it once. Returns false, having written nothing, at a fault.
  NG_DEVICE bool try_whole(const Bits (&in)[3]) const {
    LanesOf<T> x[3], out[2];
    take_inputs(x, [&](int k) { return widen_packet<T>(in[k]); });
    Options<C> options = job.options;
    // Both of its gradients cost less than the branches that would leave one out.
    if (kBackward && std::is_same_v<Rule, Div>) options.wanted = 3;
    Hope hope;
    compute(x, out, options, hope);
    if (!NG_LIKELY(hope.held)) return false;
    NG_UNROLL
    for (int k = 0; k < (kBackward ? Rule::kInputs : 1); ++k) {
      char* const to = job.out[k].data;
      const Sink sink = job.out[k].sink;
      if constexpr (kIndexes) {
        NG_UNROLL
        for (int i = 0; i < N; i += 2)
          store(to + 8 * (first + i),
                Packet<int64_t>{{int64_t(out[0].lane[i]), int64_t(out[0].lane[i + 1])}});
      } else if (!kBackward || sink == kAsComputed) {
        store(to + first * sizeof(T), narrow_packet<T>(out[k]));
      } else if (kSums && sink == kTerms) {
        NG_UNROLL
        for (int i = 0; i < N; ++i) terms[i] = out[k].lane[i];
      } else if constexpr (kNarrows) {
        if (sink == kAsHalf) store(to + first * sizeof(Half), narrow_packet<Half>(out[k]));
        if (sink == kAsBFloat16) store(to + first * sizeof(Half), narrow_packet<BFloat16>(out[k]));
      }
    }
    using Mask = typename Word<N>::Type;
    if (!kBackward && job.out[1].data)
      store(job.out[1].data + first, static_cast<Mask>(0x0101010101010101));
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
      compute(x, out, job.options, tally);
      NG_UNROLL
      for (int k = 0; k < 2; ++k) {
        const Sink sink = job.out[k].sink;
        rotate(results[k], narrow<T>(out[k].lane[0]));
        if (kSums && sink == kTerms) terms[i] = out[k].lane[0];
        if (kNarrows && is_narrow(sink) && i < live)
          store_narrow(job.out[k].data, first + i, sink, out[k].lane[0]);
      }
      if (kIndexes && i < live) store(job.out[0].data + 8 * (first + i), int64_t(out[0].lane[0]));
      if (!kBackward && job.out[1].data && i < live)
        store(job.out[1].data + first + i, out[1].lane[0] != 0);
    }
    NG_UNROLL
    for (int k = 0; k < (kBackward ? Rule::kInputs : !kIndexes); ++k) {
      if (!kBackward || job.out[k].sink == kAsComputed)
        deposit<T>(job.out[k].data + first * sizeof(T), sizeof(T), live, true, results[k]);
    }
  }
};

// How many blocks a multiprocessor is to hold, which bounds their registers.
template <class Rule, bool kBackward, class T>
constexpr int least_blocks() {
  if (sizeof(T) == 8 || kBackward) return 2;
#if __CUDA_ARCH__ >= 800  // sm_75 has threads for only four
  if (std::is_same_v<Rule, Div> && sizeof(T) == 4) return 5;
#endif
  return 3;
}

template <class Rule, bool kBackward, class T, bool kBroadcasts>
__global__ void __launch_bounds__(kThreads, (least_blocks<Rule, kBackward, T>()))
    elementwise_stream(const __grid_constant__ Stream<Widened<T>> job, Counter* counts) {
  using C = Widened<T>;
  using Work = Packets<Rule, kBackward, T, kBroadcasts>;
  constexpr int N = Work::N;
  constexpr bool kSums = Work::kSums;
  __shared__ C terms[kSums ? kTile<T> : 1];
  const int tile = kSums ? job.tile : kTile<T>, own = thread_index() * N;
  const int64_t begin = block_index() * tile;
  const int count = smaller<int64_t>(tile, job.count - begin);

  Bits now[3], next[3];
  read_tile<Rule, kBackward, T, kBroadcasts>(job, begin, count, now, next);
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
    sum_rows<T, Work::kNarrows>(job, terms, count, tally);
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
      if (kCanNarrow<Rule, kBackward, C> && job.data[k] && job.stored[k] != job.dtype)
        out[k] = saturate(out[k], is_finite(out[k]), range_of<C>(job.stored[k]), tally);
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
      if (job.dtype != DType::kFloat32 || float_size(job.stored[k]) != 2) return Kernel::kStrided;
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

// A tile that is summed holds whole rows, and whole packets. So it may hold none.
template <class T>
int rows_in_tile(int64_t row) {
  const int together = Packet<T>::kSize / std::gcd<int64_t>(row, Packet<T>::kSize);
  return kTile<T> / (row * together) * together;
}

template <class T>
Stream<Widened<T>> plan_stream(const ElementwiseJob& job) {
  constexpr int N = Packet<T>::kSize;
  const auto& loop = job.loop;
  Stream<Widened<T>> stream = {};
  stream.count = loop.count, stream.options = job.options<Widened<T>>();
  for (int k = 0; k < 2; ++k) {
    const DType stored = job.data[k] && job.backward ? job.stored[k] : job.dtype;
    stream.out[k].sink = !job.data[k]                ? kNowhere
                         : stored == job.dtype       ? kAsComputed
                         : stored == DType::kFloat16 ? kAsHalf
                                                     : kAsBFloat16;
    stream.out[k].data = job.data[k], stream.out[k].range = range_of<Widened<T>>(stored);
  }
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
    const bool widens = input.stored != job.dtype;
    stream.widens |= widens;
    input.packed = input.step == float_size(input.stored) && is_aligned(input.data, 16);
    if (input.packed && input.linear) input.source = widens ? kPackedNarrow : kPacked;
    if (input.data && input.step == 0 && stream.packets_stay_in_rows && !widens)
      input.source = kOneNumberEach;
    input.weight[0] = input.step;
    for (int dim = 1; !input.linear && dim < kBroadcastDims; ++dim) {
      input.weight[dim] = loop.stride[dim][k] - size[dim - 1] * loop.stride[dim - 1][k];
      input.packed &= loop.stride[dim][k] % 16 == 0;
    }
  }
  stream.tile = kTile<T>;
  if (job.summed >= 0) {
    stream.sums = stream.out[job.summed], stream.row = size[0];
    stream.out[job.summed] = {nullptr, kTerms, stream.options.range};
    stream.rows_in_tile = rows_in_tile<T>(stream.row),
    stream.tile = stream.row * stream.rows_in_tile;
    for (int team = 1; team < kWarp && team * kTermsPerThread < stream.row; team *= 2)
      ++stream.team_shift;
  }
  return stream;
}

template <class Given, bool kBackward>
void launch_rule(const ElementwiseJob& job, const Launch& launch) {
  const Kernel kernel = choose(job, Given::kInputs);
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    constexpr bool kPow = std::is_same_v<Given, Pow>;
    using Rule = std::conditional_t<kPow && sizeof(T) == 2, PowBy<RoughPower>, Given>;
    if (kernel == Kernel::kStrided) {
      return start("strided", elementwise_strided<Rule, kBackward, Widened<T>>,
                   ceil_div(job.loop.count, kStridedTile), kThreads, launch, job, launch.counts);
    }
    // Only the cheapest rules notice the registers that broadcasting takes.
    constexpr bool kBinary = Rule::kInputs > 1;
    constexpr bool kLean = std::is_same_v<Rule, Div> || (kPow && !kBackward);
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
  int64_t step = float_size(job.stored[job.summed]);
  for (int dim = 1; dim < loop.ndim; step *= loop.extent[dim++].size) {
    if (loop.stride[dim][job.summed] != step) return false;
  }
  const int rows = with_float_type(
      job.dtype, [&](auto stored) { return rows_in_tile<decltype(stored)>(loop.extent[0].size); });
  return loop.stride[0][job.summed] == 0 && rows > 0 && choose(job, 2) == Kernel::kBroadcast;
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
