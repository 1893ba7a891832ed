// A block works on one camera, and a thread on a group of points: three packets, which it
// transposes in registers. What does not suit that goes to cameras.cu.
#include "core/project.h"
#include "core/unproject.h"
#include "cuda/cameras.h"

namespace numguard::cuda {
namespace {

// What a kernel is compiled for. Each step takes more registers, so fewer threads are in flight.
enum Tier {
  kPlain,    // at most a focal length and a principal point
  kLinear,   // also a pose or a matrix
  kPinhole,  // also the commonest lens
  kFisheye,  // or the next
};

template <class T, Tier kTier>
constexpr int kGroup = kTier == kPlain || sizeof(T) > 2 ? Packet<T>::kSize : 4;

template <class T, Tier kTier>
constexpr int kResident = sizeof(T) == 8                            ? 1
                          : kTier > kLinear || kGroup<T, kTier> > 4 ? 3
                                                                    : 4;

// Once there are enough blocks to fill a GPU, each spreads the cost of its camera over some rounds.
// A plain camera costs little, and the inverse has no registers to spare.
constexpr int64_t kBusyBlocks = 2048;
template <Tier kTier, bool kInverse>
constexpr int64_t kMostRounds = kTier == kPlain || kInverse ? 1 : 4;

// Which arrays hold their numbers side by side.
struct Dense {
  bool in, incoming, depth;
};

// Some consecutive points of one camera, which has `count`. Those past either end are read as NaN,
// so that they have no gradient to count.
template <class T, int kSize>
struct Group {
  using P = Packet<T, kSize>;
  using C = Widened<T>;
  int64_t camera, first, count;

  NG_DEVICE bool has(int i) const { return uint64_t(first + i) < uint64_t(count); }

  NG_DEVICE bool is_packed(const char* start) const {
    return (first >= 0) & (first + kSize <= count) & is_aligned(start, sizeof(P));
  }

  template <int kWidth>
  NG_DEVICE void read(const PointArray& array, bool is_dense, Point<C> (&points)[kSize]) const {
    const T nan = bit_cast<T>(typename Word<sizeof(T)>::Type(-1));
    P packets[3];
    const auto number = [&](int i, int axis) -> T& {
      return packets[(i * kWidth + axis) / kSize].item[(i * kWidth + axis) % kSize];
    };
    const char* const start = array.address(camera, first);
    if (NG_LIKELY(is_dense & is_packed(start))) {
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i) packets[i] = load<P>(start + i * sizeof(P));
    } else {
      NG_UNROLL
      for (int n = 0; n < kSize * kWidth; ++n) {
        const int i = n / kWidth, axis = n % kWidth;
        number(i, axis) =
            has(i) ? load<T>(start + i * array.point_stride + axis * array.coordinate_stride) : nan;
      }
    }
    NG_UNROLL
    for (int i = 0; i < kSize; ++i)
      points[i] = {widen(number(i, 0)), kWidth > 1 ? widen(number(i, 1)) : 0,
                   kWidth > 2 ? widen(number(i, 2)) : 0};
  }

  template <int kWidth>
  NG_DEVICE void write(const PointArray& array, const Point<C> (&points)[kSize]) const {
    P packets[kWidth];
    Lanes<C, kSize> numbers[kWidth];
    NG_UNROLL
    for (int n = 0; n < kSize * kWidth; ++n) {
      const Point<C>& point = points[n / kWidth];
      numbers[n / kSize].lane[n % kSize] = n % kWidth == 0   ? point.x
                                           : n % kWidth == 1 ? point.y
                                                             : point.z;
    }
    NG_UNROLL
    for (int i = 0; i < kWidth; ++i) packets[i] = bit_cast<P>(narrow_packet<T>(numbers[i]));
    char* const start = array.address(camera, first);
    if (NG_LIKELY(is_packed(start))) {
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i) store(start + i * sizeof(P), packets[i]);
    } else {
      NG_UNROLL
      for (int n = 0; n < kSize * kWidth; ++n) {
        if (has(n / kWidth)) store(start + n * sizeof(T), packets[n / kSize].item[n % kSize]);
      }
    }
  }
};

// A plain camera is four numbers in registers. Any other lies in shared memory.
template <Tier kTier, class Rule, class C = typename Rule::C>
NG_DEVICE void load_camera(const ProjectJob& job, const ProjectForm& form, int64_t index,
                           typename Rule::Device& camera) {
  if constexpr (kTier == kPlain) {
    NG_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const bool used = i == kFocalX || i == kFocalY || i == kCentreX || i == kCentreY;
      camera.slot[i] = used ? job.slot<C>(index, i) : 0;
    }
    const C* const slot = camera.slot;
    camera.probe = slot[kFocalX] * 0 + slot[kFocalY] * 0 + slot[kCentreX] * 0 + slot[kCentreY] * 0;
    camera.usable = camera.probe == 0;
  } else {
    for (int i = thread_index(); i < kSlots; i += block_size())
      camera.slot[i] = job.slot<C>(index, i);
    barrier();  // the camera is loaded
    if (thread_index() == 0) camera.template inspect<Rule::kLenses>(form);
    barrier();  // the camera is inspected
  }
}

template <class T, Tier kTier, bool kBackward, bool kInverse>
__global__ void __launch_bounds__(kThreads, kResident<T, kTier>)
    project_points(const __grid_constant__ ProjectJob job,
                   const __grid_constant__ ProjectOptions<Widened<T>> options, Extent pieces,
                   int rounds, Dense dense, Counter* counts) {
  using C = Widened<T>;
  constexpr int kSize = kGroup<T, kTier>;
  if (kMostRounds<kTier, kInverse> == 1) rounds = 1;
  ProjectForm form = job.form;
  form.camera_gradients = false;
  if (kTier == kPlain) form.has_pose = false;
  if (kTier == kPlain && form.intrinsics != Intrinsics::kNone) form.intrinsics = Intrinsics::kFocal;
  constexpr LensSet kSet = kTier == kPinhole   ? kOnlyPinhole
                           : kTier == kFisheye ? kOnlyFisheye
                                               : kNoLenses;
  using Rule = std::conditional_t<kInverse, Unprojection<C, kSet>, Projection<C, kSet>>;
  alignas(16) __shared__ typename Rule::Device shared_camera;
  typename Rule::Device own_camera;
  auto& camera = kTier == kPlain ? own_camera : shared_camera;
  const int64_t index = pieces.quotient(block_index()), piece = block_index() - index * pieces.size;

  // Groups start where a contiguous batch is aligned, which need not be where this camera starts.
  const int64_t first =
      (piece * rounds * block_size() + thread_index()) * kSize - (index * job.points & (kSize - 1));
  Group<T, kSize> group = {index, first, job.points};
  const bool result_is_wide = kInverse || form.has_depth;
  Point<C> points[kSize], incoming[kSize];
  PointTally tally;
  NG_NO_UNROLL
  for (int round = 0; round < rounds; ++round, group.first += block_size() * kSize) {
    group.template read<kInverse ? 2 : 3>(job.in, dense.in, points);
    if (kInverse && form.has_depth) {
      group.template read<1>(job.depth, dense.depth, incoming);
      NG_UNROLL
      for (int i = 0; i < kSize; ++i) points[i].z = incoming[i].x;
    }
    if (kBackward && result_is_wide) group.template read<3>(job.incoming, dense.incoming, incoming);
    if (kBackward && !result_is_wide)
      group.template read<2>(job.incoming, dense.incoming, incoming);
    // While the points are on their way.
    if (round == 0) load_camera<kTier, Rule>(job, form, index, camera);
    if (kTier > kLinear) barrier();  // or the compiler would hold the whole camera in registers
    if (group.first >= job.points) continue;

    const int64_t start = index * job.points + group.first;
    NG_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const Rule rule(form, options, camera, points[i]);
      if constexpr (kBackward) {
        points[i] = rule.backward(incoming[i], nullptr, true, tally);
      } else {
        tally.position = start + i, tally.is_real = group.has(i);
        if (job.mask && group.has(i))
          store(reinterpret_cast<char*>(job.mask + start) + i, rule.mask());
        points[i] = rule.result(tally);
      }
    }
    if (job.out.data)
      (kBackward ? !kInverse : result_is_wide) ? group.template write<3>(job.out, points)
                                               : group.template write<2>(job.out, points);
    if (kInverse && kBackward && job.by_depth.data) {
      NG_UNROLL
      for (int i = 0; i < kSize; ++i) points[i].x = points[i].z;
      group.template write<1>(job.by_depth, points);
    }
  }
  tally.flush(counts);
}

// A warp takes a lens, unless there are so many that a thread for each fills the GPU.
constexpr int64_t kMostLensesForWarps = 1024;

struct WarpSearch {
  static constexpr int bits = 5;
  int rank;
  NG_DEVICE static int count(bool flag) { return count_in_warp(flag); }
};

template <bool kShares>
__global__ void __launch_bounds__(kWarp) fold_limits(const __grid_constant__ FoldJob job) {
  const int64_t camera = kShares ? block_index() : block_index() * kWarp + thread_index();
  if (camera >= job.cameras) return;
  kShares ? job.solve(camera, WarpSearch{thread_index()}) : job.solve(camera);
}

template <class T, Tier kTier, bool kInverse = false>
void launch_points(const ProjectJob& job, const Launch& launch) {
  constexpr int kSize = kGroup<T, kTier>;
  const int64_t groups = ceil_div(job.points + kSize - 1, kSize);
  const int threads = smaller<int64_t>(kThreads, ceil_div(groups, kWarp) * kWarp);
  const int64_t blocks = ceil_div(groups, threads);
  const int most_rounds =
      smaller(job.cameras * blocks / kBusyBlocks + 1, kMostRounds<kTier, kInverse>);
  const int64_t pieces = ceil_div(blocks, most_rounds);
  const auto is_dense = [](const PointArray& array, int width) {
    return (width == 1 || array.coordinate_stride == sizeof(T)) &&
           array.point_stride == width * int64_t{sizeof(T)};
  };
  const Dense dense = {is_dense(job.in, job.in_width()), is_dense(job.incoming, job.result_width()),
                       is_dense(job.depth, 1)};
  const char* const names[] = {"plain points", "linear points", "bent points", "bent points"};
  start(names[kTier],
        job.backward ? project_points<T, kTier, true, kInverse>
                     : project_points<T, kTier, false, kInverse>,
        job.cameras * pieces, threads, launch, job, job.options<Widened<T>>(), Extent::of(pieces),
        int(ceil_div(blocks, pieces)), dense, launch.counts);
}

// With fewer points, a block would spend most of its time on its camera.
constexpr int64_t kLeastPoints = 256;
// With fewer in all, a thread would take too long over its four points while others stand idle.
constexpr int64_t kLeastBentPoints = 1 << 14;

// What is rare, or bound by arithmetic, gains too little from packets to pay for more kernels.
bool moves_packets(const ProjectJob& job) {
  if (job.form.camera_gradients || (job.points < kLeastPoints && job.cameras > 1)) return false;
  if (job.in_double && job.dtype != DType::kFloat64) return false;
  if (job.inverse) return job.form.lens == kNoLens && job.dtype == DType::kFloat32;
  if (job.form.lens == kNoLens) return true;
  return job.form.lens <= kFisheyeLens && job.dtype == DType::kFloat32 &&
         job.cameras * job.points >= kLeastBentPoints;
}

}  // namespace

void run(const ProjectJob& job, char* scratch, const Launch& launch) {
  const ProjectForm& form = job.form;
  if (!moves_packets(job)) return launch_one_by_one(job, scratch, launch);
  if (job.inverse) return launch_points<float, kLinear, true>(job, launch);
  if (form.lens == kPinholeLens) return launch_points<float, kPinhole>(job, launch);
  if (form.lens == kFisheyeLens) return launch_points<float, kFisheye>(job, launch);
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    const bool is_plain = !form.has_pose && form.intrinsics != Intrinsics::kMatrix;
    (is_plain ? launch_points<T, kPlain> : launch_points<T, kLinear>)(job, launch);
  });
}

void run(const FoldJob& job, const Launch& launch) {
  const bool shares = job.cameras <= kMostLensesForWarps;
  start("fold limits", shares ? fold_limits<true> : fold_limits<false>,
        shares ? job.cameras : ceil_div(job.cameras, kWarp), kWarp, launch, job);
}

}  // namespace numguard::cuda
