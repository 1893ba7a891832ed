// One kernel serves every rule of a fixed width. A block copies a tile of rows through shared
// memory as they are stored, in whole packets where it can, and a thread computes whole rows.
#include "core/rules.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

// A tile fills about this much shared memory, so that eight blocks fit a multiprocessor.
constexpr int kTileBytes = 24 * 1024;

// The rows of one block. Gradients take the places of their inputs.
template <class C, class Rule>
struct Tile {
  static constexpr int kIn = Rule::kIn.count(), kOut = Rule::kOut.count();
  static constexpr int kFitting =
      kTileBytes / (kThreads * (Rule::kInputs * kIn + kOut) * sizeof(C));
  static constexpr int kRows = kThreads * (kFitting < 1 ? 1 : kFitting > 4 ? 4 : kFitting);
  static constexpr int kInPackets = kRows * kIn * sizeof(C) / 16;
  static constexpr int kOutPackets = kRows * kOut * sizeof(C) / 16;

  // The same bytes hold twice as many rows of 16-bit numbers.
  NG_INLINE static int rows_of(DType dtype) { return kRows << (dtype > DType::kFloat32); }
};

// For one operand, since an array that is indexed at run time would lie in local memory.
NG_DEVICE int64_t offset_of(const FixedJob& job, int k, int64_t row) {
  int64_t offset = 0;
  NG_NO_UNROLL
  for (int dim = 0; dim < job.rows.ndim; ++dim) {
    const int64_t outer = dim + 1 < job.rows.ndim ? job.rows.extent[dim].quotient(row) : 0;
    offset += (row - outer * job.rows.extent[dim].size) * job.rows.stride[dim][k], row = outer;
  }
  return offset;
}

// Between a tile and an operand of any layout, with a row's worth of loads on their way at once.
// Three threads share a matrix, so that a warp reads from fewer lines of the cache.
template <class C, int kWidth>
NG_DEVICE void move_numbers(const FixedJob& job, int k, int64_t first, int rows, Bits* staged) {
  constexpr int kParts = kWidth == 9 ? 3 : 1, kRun = kWidth / kParts;
  const unsigned runs = rows * kParts;
  NG_NO_UNROLL
  for (unsigned run = thread_index(); run < runs; run += kThreads * kParts) {
    char* starts[kParts];
    unsigned places[kParts];
    NG_UNROLL
    for (int part = 0; part < kParts; ++part) {
      places[part] = run + part * kThreads < runs ? run + part * kThreads : run;  // or again
      starts[part] = job.data[k] + offset_of(job, k, first + places[part] / kParts) +
                     places[part] % kParts * job.within[k][kRun % kWidth];
    }
    const auto as = [&](auto stored) {
      using T = decltype(stored);
      T numbers[kWidth];
      const auto in_memory = [&](int i) { return starts[i / kRun] + job.within[k][i % kRun]; };
      const auto in_tile = [&](int i) -> T& {
        return reinterpret_cast<T*>(staged)[places[i / kRun] * kRun + i % kRun];
      };
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i)
        numbers[i] = k < kFirstIn ? in_tile(i) : load<T>(in_memory(i));
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i)
        k < kFirstIn ? store(in_memory(i), numbers[i]) : void(in_tile(i) = numbers[i]);
    };
    sizeof(C) == 4 && job.dtype != DType::kFloat32 ? as(Half{}) : as(C{});
  }
}

template <int kWidth, class C, class Body>
NG_DEVICE void with_staged_row(Bits* staged, DType dtype, int row, Body&& body) {
  // Reading an even width in pairs or fours keeps a warp off the same banks.
  constexpr int kAtOnce = kWidth % 4 == 0 && sizeof(C) == 4 ? 4 : kWidth % 2 == 0 ? 2 : 1;
  const auto as = [&](auto stored) {
    auto* const packets = reinterpret_cast<Packet<decltype(stored), kAtOnce>*>(staged);
    NG_UNROLL
    for (int i = 0; i < kWidth; i += kAtOnce)
      body(stored, packets[(row * kWidth + i) / kAtOnce], i);
  };
  if constexpr (sizeof(C) == 4) {
    if (dtype == DType::kFloat16) return as(Half{});
    if (dtype == DType::kBFloat16) return as(BFloat16{});
  }
  as(C{});
}

template <int kWidth, class C>
NG_DEVICE void take_row(Bits* staged, DType dtype, int row, C* x) {
  with_staged_row<kWidth, C>(staged, dtype, row, [&](auto, auto packet, int first) {
    NG_UNROLL
    for (int i = 0; i < packet.kSize; ++i) x[first + i] = widen(packet.item[i]);
  });
}

template <int kWidth, class C>
NG_DEVICE void put_row(Bits* staged, DType dtype, int row, const C* x) {
  with_staged_row<kWidth, C>(staged, dtype, row, [&](auto stored, auto& place, int first) {
    std::remove_reference_t<decltype(place)> packet;
    NG_UNROLL
    for (int i = 0; i < packet.kSize; ++i) packet.item[i] = narrow<decltype(stored)>(x[first + i]);
    place = packet;
  });
}

// Bit k of `packed` says that operand k is one aligned run of memory.
template <class C, class Rule, bool kBackward>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 8 ? 1 : 4)
    fixed_rows(const __grid_constant__ FixedJob job,
               const __grid_constant__ FixedOptions<C> options, unsigned packed, Counter* counts) {
  using Shape = Tile<C, Rule>;
  constexpr int kIn = Shape::kIn, kOut = Shape::kOut, kInputs = Rule::kInputs;
  __shared__ Bits inputs[kInputs][Shape::kInPackets], results[Shape::kOutPackets];
  const int most = Shape::rows_of(job.dtype);
  const int64_t first = block_index() * most;
  const int rows = smaller<int64_t>(most, job.rows.count - first);
  if (rows < most) packed = 0;

  // Calls `body(i, packet, its address)` for this thread's share of a packed operand.
  const auto for_each_packet = [&](int k, auto width, auto body) {
    if (!(packed >> k & 1)) return;
    constexpr int kCount = Shape::kRows * width.value * sizeof(C) / 16;
    char* const start = job.data[k] + block_index() * kCount * 16;
    NG_UNROLL
    for (int i = 0; i * kThreads < kCount; ++i) {
      const int packet = i * kThreads + thread_index();
      if ((i + 1) * kThreads <= kCount || packet < kCount) body(i, packet, start + packet * 16);
    }
  };
  const auto move_unpacked = [&](int k, auto width, Bits* staged) {
    if (!(packed >> k & 1)) move_numbers<C, width.value>(job, k, first, rows, staged);
  };
  constexpr std::integral_constant<int, kIn> kInWidth;
  constexpr std::integral_constant<int, kOut> kOutWidth;
  const auto for_each_input = [&](auto body) {
    NG_UNROLL
    for (int k = 0; k < kInputs; ++k) body(kFirstIn + k, kInWidth, inputs[k]);
    if (kBackward) body(kIncoming, kOutWidth, results);
  };
  const auto write = [&](int k, auto width, Bits* staged) {
    for_each_packet(k, width, [&](int, int packet, char* to) { store(to, staged[packet]); });
    move_unpacked(k, width, staged);
  };

  // Every load is on its way before the first is waited for.
  Bits loaded[kElementwiseOperands][(Shape::kInPackets + Shape::kOutPackets) / kThreads + 1];
  for_each_input([&](int k, auto width, Bits*) {
    for_each_packet(k, width, [&](int i, int, char* from) { loaded[k][i] = load<Bits>(from); });
  });
  for_each_input([&](int k, auto width, Bits* staged) {
    for_each_packet(k, width, [&](int i, int packet, char*) { staged[packet] = loaded[k][i]; });
  });
  for_each_input(move_unpacked);
  barrier();  // the rows are staged

  Tally tally;
  NG_NO_UNROLL
  for (int row = thread_index(); row < rows; row += kThreads) {
    C x[kInputs * kIn], y[kOut];
    NG_UNROLL
    for (int k = 0; k < kInputs; ++k) take_row<kIn>(inputs[k], job.dtype, row, x + k * kIn);
    if constexpr (kBackward) {
      C by[kInputs * kIn];
      take_row<kOut>(results, job.dtype, row, y);
      Rule::backward(y, x, by, options, tally);
      NG_UNROLL
      for (int k = 0; k < kInputs; ++k) put_row<kIn>(inputs[k], job.dtype, row, by + k * kIn);
    } else {
      tally.position = first + row;
      const bool genuine = Rule::forward(x, y, options, tally);
      put_row<kOut>(results, job.dtype, row, y);
      if (job.data[kSecondOut])
        store(job.data[kSecondOut] + offset_of(job, kSecondOut, tally.position), genuine);
    }
  }
  barrier();  // the results are staged
  if (!kBackward) write(kFirstOut, kOutWidth, results);
  NG_UNROLL
  for (int k = 0; kBackward && k < kInputs; ++k) {
    if (job.data[k]) write(k, kInWidth, inputs[k]);
  }
  tally.flush(counts);
}

template <class C, class Rule>
void launch_rule(const FixedJob& job, const Launch& launch) {
  using Shape = Tile<C, Rule>;
  unsigned packed = 0;
  for (int k = 0; k < kElementwiseOperands; ++k) {
    const int width =
        k == kIncoming || (k == kFirstOut && !job.backward) ? Shape::kOut : Shape::kIn;
    packed |= (job.rows.ndim == 1 && job.is_dense(k, width) && is_aligned(job.data[k], 16)) << k;
  }
  start("fixed rows", job.backward ? fixed_rows<C, Rule, true> : fixed_rows<C, Rule, false>,
        ceil_div(job.rows.count, Shape::rows_of(job.dtype)), kThreads, launch, job,
        FixedOptions<C>(job), packed, launch.counts);
}

}  // namespace

void run(const FixedJob& job, const Launch& launch) {
  FixedRules::for_each([&](auto rule, int place) {
    using Rule = decltype(rule);
    if (place == job.rule)
      (job.dtype == DType::kFloat64 ? launch_rule<double, Rule> : launch_rule<float, Rule>)(job,
                                                                                            launch);
  });
}

}  // namespace numguard::cuda
