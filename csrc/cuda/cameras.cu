// The camera kernel for any lens, direction, dtype and layout. From one thread to many blocks share
// a camera, and each thread takes a point at a time. Camera gradients are summed in a fixed order,
// without atomics.
#include "cuda/cameras.h"

#include "core/project.h"
#include "core/unproject.h"

namespace numguard::cuda {
namespace {

// A camera for each thread takes up to 38 KB of shared memory.
template <class C>
constexpr int kCameraThreads = 512 / sizeof(C);

// An odd number of packets keeps the cameras of neighbouring threads on different banks.
template <class Device>
union alignas(16) Row {
  Device camera;
  char room[((sizeof(Device) + 15) / 16 | 1) * 16];
};

// From one of a thread's points to its next, in points and then in bytes.
struct Steps {
  int64_t points, in, depth, incoming, out, by_depth;
};

// A camera has 2^`lane_bits` threads in each of `pieces` blocks.
struct Sharing {
  int lane_bits;
  Extent pieces;
};

// The cameras of a block. A warp moves 32 numbers of one camera at a time, which are neighbours in
// memory, and each of its threads keeps to one slot.
template <class Rule, class C = typename Rule::C>
struct Rows {
  static constexpr int kUsed = Rule::kBends ? kSlots : kFoldLimit,
                       kWarps = kCameraThreads<C> / kWarp;
  static constexpr int kRun = 8;
  Row<typename Rule::Device>* rows;
  int64_t first;
  int count;

  NG_DEVICE C& number(int row, int slot) const { return rows[row].camera.slot[slot]; }
  NG_DEVICE static int lane() { return unsigned(thread_index()) % kWarp; }
  NG_DEVICE static int warp() { return unsigned(thread_index()) / kWarp; }

  // Calls `body(i)` for the i-th row of this warp, in runs. The last may reach past the cameras.
  template <class Body>
  NG_DEVICE void for_each_row(Body&& body) const {
    NG_UNROLL
    for (int run = 0; run < kWarp; run += kRun) {
      if (run * kWarps >= count) return;
      NG_UNROLL
      for (int i = run; i < run + kRun; ++i) body(i);
    }
  }

  NG_DEVICE void read_slot(const ProjectJob& job, int slot) const {
    const SlotArray array = job.slots[slot];
    const int stride = array.stride;
    const bool is_quick =
        stride && stride == array.stride && float_size(job.stored[slot]) == sizeof(C);
    const int quick_rows = is_quick ? count - warp() : 0;
    const char* const start = array.data + (first + warp()) * array.stride;
    C held[kWarp] = {};
    for_each_row([&](int i) {
      if (i * kWarps < quick_rows) held[i] = load<C>(start + int64_t{stride} * (i * kWarps));
    });
    const C common = job.slot<C>(first, slot);
    for_each_row([&](int i) { number(warp() + i * kWarps, slot) = is_quick ? held[i] : common; });
    NG_NO_UNROLL
    for (int row = warp(); array.stride && !is_quick && row < count; row += kWarps)
      number(row, slot) = job.slot<C>(first + row, slot);
  }

  NG_DEVICE void read(const ProjectJob& job) const {
    if (count * kUsed <= kCameraThreads<C>) {
      const int row = unsigned(thread_index()) / kUsed, slot = unsigned(thread_index()) % kUsed;
      if (row < count) number(row, slot) = job.slot<C>(first + row, slot);
    } else {
      NG_NO_UNROLL
      for (int slot = lane(); slot < kUsed; slot += kWarp) read_slot(job, slot);
    }
  }

  // From here on, each thread's row holds its sums.
  NG_DEVICE C total(int camera, int slot, int lanes) const {
    const int end = (camera + 1) * lanes;
    int row = camera * lanes;
    if (lanes < 4) return number(row, slot) + (lanes > 1 ? number(row + 1, slot) : 0);
    C sum = 0;
    NG_NO_UNROLL
    for (; row < end; row += 4)
      sum += (number(row, slot) + number(row + 1, slot)) +
             (number(row + 2, slot) + number(row + 3, slot));
    return sum;
  }

  NG_DEVICE void write_slot(const ProjectJob& job, int slot, int lanes, PointTally& tally) const {
    const SlotArray array = job.slot_gradients[slot];
    char* const start = array.data + (first + warp()) * array.stride;
    const int stride = array.stride, own_rows = array.data ? count - warp() : 0;
    C probe = 0;
    const auto write = [&](int after, C sum) {
      if (after < own_rows) store(start + int64_t{stride} * after, sum);
      probe = multiply_add(sum, C(0), probe);
    };
    if (lanes == 1) {
      for_each_row([&](int i) { write(i * kWarps, number(warp() + i * kWarps, slot)); });
    } else {
      NG_NO_UNROLL
      for (int after = 0; after < own_rows; after += kWarps)
        write(after, total(warp() + after, slot, lanes));
    }
    NG_NO_UNROLL
    for (int camera = warp(); probe != 0 && camera < count; camera += kWarps)
      job.store_slot_gradient<C>(first + camera, slot, total(camera, slot, lanes),
                                 total(camera, kIncomingProbe, lanes), tally);
  }

  NG_DEVICE void write_gradients(const ProjectJob& job, int lanes, PointTally& tally) const {
    NG_NO_UNROLL
    for (int slot = lane(); slot < kUsed; slot += kWarp) write_slot(job, slot, lanes, tally);
  }
};

// As `with_float_type`, for the types that `C` computes.
template <class C, bool kIsDense, class Body>
NG_DEVICE void with_stored_type(DType dtype, Body&& body) {
  if (kIsDense || dtype == (sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32)) return body(C{});
  if (sizeof(C) == 8 && dtype == DType::kFloat32) return body(float{});
  dtype == DType::kFloat16 ? body(Half{}) : body(BFloat16{});
}

// A thread's way through its points. It loads each one while it computes the one before. Dense
// points have the type `C`, and their coordinates side by side.
template <class Rule, bool kBackward, bool kIsDense, class C = typename Rule::C>
class Stream {
 public:
  int64_t position;

  NG_DEVICE Stream(const ProjectJob& job, int64_t camera, int64_t point, const Steps& steps)
      : position(camera * job.points + point),
        job_(job),
        steps_(steps),
        left_(job.points - point),
        in_(job.in.address(camera, point)),
        depth_(job.depth.address(camera, point)),
        incoming_(job.incoming.address(camera, point)),
        out_(job.out.address(camera, point)),
        by_depth_(job.by_depth.address(camera, point)) {
    fetch();
  }

  NG_DEVICE bool has_more() const { return left_ > 0; }

  NG_DEVICE void take(Point<C>& given, Point<C>& incoming) {
    with_stored_type<C, kIsDense>(job_.dtype, [&](auto stored) {
      using T = decltype(stored);
      const auto number = [&](int i) { return C(widen(bit_cast<T>(BitsOf<T>(held_[i])))); };
      given = {number(0), number(1), number(2)}, incoming = {number(3), number(4), number(5)};
    });
    left_ -= steps_.points, in_ += steps_.in, depth_ += steps_.depth, incoming_ += steps_.incoming;
    fetch();
  }

  NG_DEVICE void put(Point<C> point) {
    with_stored_type<C, kIsDense>(job_.dtype, [&](auto stored) {
      using T = decltype(stored);
      const auto write = [](char* to, C number) { store(to, narrow<T>(Widened<T>(number))); };
      if (Rule::kInverse && kBackward && job_.by_depth.data) write(by_depth_, point.z);
      if (kBackward && !job_.out.data) return;
      write(out_, point.x), write(out_ + sizeof(T), point.y);
      if (kBackward ? !Rule::kInverse : result_is_wide()) write(out_ + 2 * sizeof(T), point.z);
    });
    position += steps_.points, out_ += steps_.out, by_depth_ += steps_.by_depth;
  }

 private:
  template <class T>
  using BitsOf = typename Word<sizeof(T)>::Type;

  NG_DEVICE bool result_is_wide() const { return Rule::kInverse || job_.form.has_depth; }

  NG_DEVICE void fetch() {
    if (!has_more()) return;
    with_stored_type<C, kIsDense>(job_.dtype, [&](auto stored) {
      using W = BitsOf<decltype(stored)>;
      const auto read = [&](int to, const char* from, const PointArray& array, bool is_wide) {
        const int64_t step = kIsDense ? sizeof(W) : array.coordinate_stride;
        held_[to] = load<W>(from), held_[to + 1] = load<W>(from + step);
        if (is_wide) held_[to + 2] = load<W>(from + 2 * step);
      };
      read(0, in_, job_.in, !Rule::kInverse);
      if (Rule::kInverse && job_.depth.data) held_[2] = load<W>(depth_);
      if (kBackward) read(3, incoming_, job_.incoming, result_is_wide());
    });
  }

  const ProjectJob& job_;
  const Steps& steps_;
  int64_t left_;
  char *in_, *depth_, *incoming_, *out_, *by_depth_;
  BitsOf<C> held_[6] = {};  // as loaded, since widening them would wait for the loads
};

template <class Rule, bool kBackward, bool kIsDense, class C = typename Rule::C>
__global__ void __launch_bounds__(kCameraThreads<C>, !kIsDense      ? 1
                                                     : !kBackward   ? 7
                                                     : Rule::kBends ? 5
                                                                    : 6)
    one_by_one(const __grid_constant__ ProjectJob job,
               const __grid_constant__ ProjectOptions<C> options, Sharing sharing,
               const __grid_constant__ Steps steps, C* partial_sums, Counter* counts) {
  constexpr int kTeam = kCameraThreads<C>;
  __shared__ Row<typename Rule::Device> shared[kTeam];
  const int thread = thread_index(), lanes = 1 << sharing.lane_bits,
            own = thread >> sharing.lane_bits;
  const unsigned pieces = sharing.pieces.size, most = kTeam >> sharing.lane_bits;
  const unsigned group = sharing.pieces.quotient(block_index()),
                 piece = block_index() - group * pieces;
  const int64_t first = uint64_t{group} * most;
  const Rows<Rule> rows = {shared, first, int(smaller<int64_t>(most, job.cameras - first))};
  const int64_t point =
      own < rows.count ? int64_t{piece} * kTeam + (thread & (lanes - 1)) : job.points;
  Stream<Rule, kBackward, kIsDense> stream(job, first + own, point, steps);
  rows.read(job);
  barrier();  // the cameras are loaded
  if (thread < rows.count) shared[thread].camera.template inspect<Rule::kLenses>(job.form);
  barrier();  // the cameras are inspected

  ProjectForm form = job.form;
  if (kIsDense) form.camera_gradients = true;  // which costs less than asking at each sum
  C sums[kSlots] = {};
  PointTally tally;
  NG_NO_UNROLL
  while (stream.has_more()) {
    Point<C> given, incoming;
    stream.take(given, incoming);
    const Rule rule(form, options, shared[own].camera, given);
    if constexpr (kBackward) {
      stream.put(rule.backward(incoming, sums,
                               job.out.data || (Rule::kInverse && job.by_depth.data), tally));
    } else {
      tally.position = stream.position;
      if (job.mask) job.mask[stream.position] = rule.mask();
      stream.put(rule.result(tally));
    }
  }
  if (kBackward && job.form.camera_gradients) {
    constexpr int kSums = Rule::kBends ? kSlots : kLens;
    barrier();  // nobody reads a camera any more
    NG_UNROLL
    for (int i = 0; i < kSums; ++i) rows.number(thread, i) = sums[i];
    barrier();  // the sums are written
    if (pieces == 1) {
      rows.write_gradients(job, lanes, tally);
    } else if (thread < kSums) {
      partial_sums[(first * kSlots + thread) * pieces + piece] = rows.total(0, thread, kTeam);
    }
  }
  tally.flush(counts);
}

// 2^`lane_bits` threads add up the pieces of one slot.
template <class C>
__global__ void __launch_bounds__(kThreads)
    finish_cameras(const __grid_constant__ ProjectJob job, int pieces, int lane_bits,
                   const C* partial_sums, Counter* counts) {
  const int thread = block_index() * kThreads + thread_index(), lanes = 1 << lane_bits;
  const int camera = (thread >> lane_bits) / kSlots, slot = (thread >> lane_bits) % kSlots;
  const int lane = thread & (lanes - 1);
  const bool is_wanted = camera < job.cameras && job.slot_gradients[slot].data;
  const auto total = [&](int slot, int first, int step) {
    const C* const row = partial_sums + (camera * kSlots + slot) * pieces;
    double sum = 0;
    in_runs<16>(first, pieces, step, [&](int i) { return row[i]; }, [&](C x) { sum += x; });
    return sum;
  };
  double sum = is_wanted ? total(slot, lane, lanes) : 0;
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    sum += exchange_in_warp(sum, distance);
  PointTally tally;
  if (is_wanted && lane == 0) {
    const double probe = is_finite(C(sum)) ? 0 : total(kIncomingProbe, 0, 1);
    job.store_slot_gradient<C>(camera, slot, sum, probe, tally);
  }
  tally.flush(counts);
}

int bits_to_count(int64_t number) {
  int bits = 0;
  while (int64_t{1} << bits < number) ++bits;
  return bits;
}

// A thread takes several points, over which it spreads the cost of its camera, once that leaves
// enough threads to fill a GPU.
constexpr int64_t kBusyThreads = 1 << 16, kMostInThread = 16;
// Each block of a camera's gradient leaves a row of sums, so beyond these they loop instead.
constexpr int64_t kSummingBlocks = 2048, kMostSummingPieces = 1024;

template <class C>
Sharing sharing_of(const ProjectJob& job) {
  const int64_t in_thread =
      smaller(larger<int64_t>(job.cameras * job.points / kBusyThreads, 1), kMostInThread);
  // Fewer than four lanes would leave most of each sector to a later access.
  const int64_t threads = larger(ceil_div(job.points, in_thread), smaller<int64_t>(job.points, 4));
  int64_t pieces = ceil_div(threads, kCameraThreads<C>);
  if (job.form.camera_gradients)
    pieces = smaller(pieces, smaller(ceil_div(kSummingBlocks, job.cameras), kMostSummingPieces));
  return {bits_to_count(smaller<int64_t>(threads, kCameraThreads<C>)), Extent::of(pieces)};
}

template <class Rule, bool kIsDense = false>
auto kernel_of(const ProjectJob& job) {
  return job.backward ? one_by_one<Rule, true, kIsDense> : one_by_one<Rule, false, kIsDense>;
}

template <class C>
auto kernel_for(const ProjectJob& job) {
  const int lens = job.form.lens;
  if (job.inverse)
    return lens == kNoLens ? kernel_of<Unprojection<C, kNoLenses>>(job)
                           : kernel_of<Unprojection<C, kAllLenses>>(job);
  if constexpr (sizeof(C) == 4) {
    const bool is_dense = job.dtype == DType::kFloat32 && job.in.coordinate_stride == sizeof(C) &&
                          (!job.backward || job.incoming.coordinate_stride == sizeof(C));
    if (is_dense && lens == kNoLens) return kernel_of<Projection<C, kNoLenses>, true>(job);
    if (is_dense && lens == kPinholeLens) return kernel_of<Projection<C, kOnlyPinhole>, true>(job);
    if (is_dense && lens == kFisheyeLens) return kernel_of<Projection<C, kOnlyFisheye>, true>(job);
  }
  return lens == kNoLens ? kernel_of<Projection<C, kNoLenses>>(job)
                         : kernel_of<Projection<C, kAllLenses>>(job);
}

template <class C>
void launch_for(const ProjectJob& job, char* scratch, const Launch& launch) {
  const Sharing sharing = sharing_of<C>(job);
  const int64_t pieces = sharing.pieces.size, threads = pieces << sharing.lane_bits;
  const auto step = [&](const PointArray& array) { return threads * array.point_stride; };
  const Steps steps = {threads,       step(job.in),      step(job.depth), step(job.incoming),
                       step(job.out), step(job.by_depth)};
  C* const partial_sums = reinterpret_cast<C*>(scratch);
  start("single points", kernel_for<C>(job),
        ceil_div(job.cameras, kCameraThreads<C> >> sharing.lane_bits) * pieces, kCameraThreads<C>,
        launch, job, job.options<C>(), sharing, steps, partial_sums, launch.counts);
  if (!job.form.camera_gradients || pieces == 1) return;
  const int lane_bits = bits_to_count(smaller<int64_t>(ceil_div(pieces, 16), kWarp));
  start("finish cameras", finish_cameras<C>, ceil_div(job.cameras * kSlots << lane_bits, kThreads),
        kThreads, launch, job, int(pieces), lane_bits, partial_sums, launch.counts);
}

}  // namespace

int64_t scratch_bytes(const ProjectJob& job) {
  if (!job.form.camera_gradients) return 0;
  const int64_t pieces = (job.in_double ? sharing_of<double> : sharing_of<float>)(job).pieces.size;
  return pieces == 1 ? 0 : job.cameras * kSlots * pieces * (job.in_double ? 8 : 4);
}

void launch_one_by_one(const ProjectJob& job, char* scratch, const Launch& launch) {
  (job.in_double ? launch_for<double> : launch_for<float>)(job, scratch, launch);
}

}  // namespace numguard::cuda
