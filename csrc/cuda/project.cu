// A block works on one camera, and a thread on a group of points: three packets, which it
// transposes in registers. Camera gradients are summed in a fixed order, without atomics.
#include "core/project.h"
#include "core/unproject.h"
#include "cuda/cameras.h"

namespace numguard::cuda {
namespace {

// What a kernel is compiled for. Each step takes more registers, so fewer threads are in flight.
enum Tier {
  kPlain,    // at most a focal length and a principal point
  kLinear,   // also a pose or a matrix
  kSumming,  // also their gradients
  kBent,     // also one of the common lenses
};

template <class T, Tier kTier>
constexpr int kGroup = kTier == kPlain || sizeof(T) > 2 ? Packet<T>::kSize : 4;

// Some consecutive points of one camera. Only those from `begin` to `end` exist.
template <class T, int kSize>
struct Group {
  using P = Packet<T, kSize>;
  using C = Widened<T>;
  int64_t camera, first;
  int begin, end;

  NG_DEVICE bool has(int i) const { return i >= begin && i < end; }

  NG_DEVICE bool is_packed(const PointArray& array, int width) const {
    return begin == 0 && end == kSize && (width == 1 || array.coordinate_stride == sizeof(T)) &&
           array.point_stride == width * int64_t{sizeof(T)} &&
           is_aligned(array.address(camera, first), sizeof(P));
  }

  template <int kWidth>
  NG_DEVICE void read(const PointArray& array, Point<C> (&points)[kSize]) const {
    P packets[3] = {};
    const auto number = [&](int i, int axis) -> T& {
      return packets[(i * kWidth + axis) / kSize].item[(i * kWidth + axis) % kSize];
    };
    const char* const start = array.address(camera, first);
    if (is_packed(array, kWidth)) {
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i) packets[i] = load<P>(start + i * sizeof(P));
    } else {
      NG_UNROLL
      for (int n = 0; n < kSize * kWidth; ++n) {
        const int i = n / kWidth, axis = n % kWidth;
        if (has(i))
          number(i, axis) =
              load<T>(start + i * array.point_stride + axis * array.coordinate_stride);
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
    if (is_packed(array, kWidth)) {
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
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8                       ? 1
                                            : sizeof(T) == 4 && kTier <= kLinear ? 4
                                                                                 : 2)
    project_points(const __grid_constant__ ProjectJob job,
                   const __grid_constant__ ProjectOptions<Widened<T>> options, Extent pieces,
                   double* scratch, Counter* counts) {
  using C = Widened<T>;
  constexpr int kSize = kGroup<T, kTier>;
  ProjectForm form = job.form;
  if (kTier == kPlain) form.has_pose = false;
  if (kTier == kPlain && form.intrinsics != Intrinsics::kNone) form.intrinsics = Intrinsics::kFocal;
  if (kTier < kSumming || !kBackward) form.camera_gradients = false;
  using Rule = std::conditional_t<kInverse, Unprojection<C, kNoLenses>,
                                  Projection<C, kTier == kBent ? kOnlyCommonLenses : kNoLenses>>;
  __shared__ typename Rule::Device shared_camera;
  typename Rule::Device own_camera;
  auto& camera = kTier == kPlain ? own_camera : shared_camera;
  const int64_t index = pieces.quotient(block_index()), piece = block_index() - index * pieces.size;

  C sums[kSlots] = {};
  Tally tally;
  // Groups start where a contiguous batch is aligned, which need not be where this camera starts.
  int64_t first =
      (piece * block_size() + thread_index()) * kSize - (index * job.points & (kSize - 1));
  for (bool starts = true; starts || (form.camera_gradients && first < job.points);
       starts = false) {
    const int begin = first < 0 ? -first : 0,
              end = larger<int64_t>(smaller<int64_t>(kSize, job.points - first), 0);
    const Group<T, kSize> group = {index, first, begin, end};
    Point<C> points[kSize], incoming[kSize];
    group.template read<kInverse ? 2 : 3>(job.in, points);
    if (kInverse && form.has_depth) {
      group.template read<1>(job.depth, incoming);
      NG_UNROLL
      for (int i = 0; i < kSize; ++i) points[i].z = incoming[i].x;
    }
    const bool result_is_wide = kInverse || form.has_depth;
    if (kBackward && result_is_wide) group.template read<3>(job.incoming, incoming);
    if (kBackward && !result_is_wide) group.template read<2>(job.incoming, incoming);
    if (starts)
      load_camera<kTier, Rule>(job, form, index, camera);  // while the points are on their way

    const auto transformed = [&](int i, Point<C> point, Point<C> gradient) {
      if (!group.has(i)) return point;
      const Rule rule(form, options, camera, point);
      if constexpr (kBackward)
        return rule.backward(gradient, sums, job.out.data || job.by_depth.data, tally);
      tally.position = index * job.points + first + i;
      if (job.mask) store(reinterpret_cast<char*>(job.mask + tally.position), rule.mask());
      return rule.result(tally);
    };
    if constexpr (kTier < kSumming) {
      NG_UNROLL
      for (int i = 0; i < kSize; ++i) points[i] = transformed(i, points[i], incoming[i]);
    } else {
      // Unrolled, this would not fit the instruction cache. The points take turns at the front.
      NG_NO_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const Point<C> result = transformed(i, points[0], incoming[0]);
        NG_UNROLL
        for (int j = 1; j < kSize; ++j) points[j - 1] = points[j], incoming[j - 1] = incoming[j];
        points[kSize - 1] = result;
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
    first += pieces.size * block_size() * kSize;
  }
  if (form.camera_gradients) store_block_sums(sums, job, scratch + block_index() * kSlots);
  tally.flush(counts);
}

template <class C>
__global__ void __launch_bounds__(kThreads)
    finish_cameras(const __grid_constant__ ProjectJob job, int64_t pieces, const double* scratch,
                   Counter* counts) {
  const double* const rows = scratch + block_index() * pieces * kSlots;
  const int lane = thread_index() % kWarp;
  const auto total = [&](int slot) {
    double sum = 0;
    for (int64_t piece = lane; piece < pieces; piece += kWarp) sum += rows[piece * kSlots + slot];
    return reduce_warp(sum);
  };
  Tally tally;
  const double probe = total(kIncomingProbe);
  for (int slot = thread_index() / kWarp; slot < kSlots; slot += kThreads / kWarp) {
    const double sum = total(slot);
    if (lane == 0) job.store_slot_gradient<C>(block_index(), slot, sum, probe, tally);
  }
  tally.flush(counts);
}

__global__ void __launch_bounds__(kWarp) fold_limits(const __grid_constant__ FoldJob job) {
  const int64_t camera = block_index() * kWarp + thread_index();
  if (camera < job.cameras) job.solve(camera);
}

// Each of these returns the number of blocks that share a camera.
template <class T, Tier kTier, bool kBackward, bool kInverse>
int64_t launch_points(const ProjectJob& job, double* scratch, const Launch& launch) {
  constexpr int kSize = kGroup<T, kTier>;
  const int64_t groups = ceil_div(job.points + kSize - 1, kSize);
  const int threads = smaller<int64_t>(kThreads, ceil_div(groups, kWarp) * kWarp);
  int64_t pieces = ceil_div(groups, threads);
  if (job.form.camera_gradients) pieces = smaller(pieces, summing_pieces(job.cameras));
  const char* const names[] = {"plain points", "linear points", "summing points", "bent points"};
  start(names[kTier], project_points<T, kTier, kBackward, kInverse>, job.cameras * pieces, threads,
        launch, job, job.options<Widened<T>>(), Extent::of(pieces), scratch, launch.counts);
  return pieces;
}

template <class T, bool kBackward, bool kInverse>
int64_t launch_tier(const ProjectJob& job, double* scratch, const Launch& launch) {
  const ProjectForm& form = job.form;
  if constexpr (!kInverse) {
    if (form.lens != kNoLens)
      return launch_points<T, kBent, kBackward, false>(job, scratch, launch);
    if (!form.camera_gradients && !form.has_pose && form.intrinsics != Intrinsics::kMatrix)
      return launch_points<T, kPlain, kBackward, false>(job, scratch, launch);
  }
  if constexpr (kBackward) {
    if (form.camera_gradients)
      return launch_points<T, kSumming, true, kInverse>(job, scratch, launch);
  }
  return launch_points<T, kLinear, kBackward, kInverse>(job, scratch, launch);
}

// What is rare, or bound by arithmetic, gains too little from packets to pay for more kernels.
int64_t launch_any(const ProjectJob& job, double* scratch, const Launch& launch) {
  const bool streams = job.inverse ? job.form.lens == kNoLens && job.dtype == DType::kFloat32
                                   : job.form.lens < kCommonLenses;
  const bool is_mixed = job.in_double && job.dtype != DType::kFloat64;
  if (!streams || is_mixed || has_few_points(job)) return launch_one_by_one(job, scratch, launch);
  if (job.inverse)
    return (job.backward ? launch_tier<float, true, true>
                         : launch_tier<float, false, true>)(job, scratch, launch);
  return with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    return (job.backward ? launch_tier<T, true, false> : launch_tier<T, false, false>)(job, scratch,
                                                                                       launch);
  });
}

}  // namespace

int64_t scratch_bytes(const ProjectJob& job) {
  if (!job.form.camera_gradients || has_few_points(job)) return 0;
  return job.cameras * summing_pieces(job.cameras) * kSlots * sizeof(double);
}

void run(const ProjectJob& job, char* memory, const Launch& launch) {
  double* const scratch = reinterpret_cast<double*>(memory);
  const int64_t pieces = launch_any(job, scratch, launch);
  if (!scratch_bytes(job)) return;
  start("finish cameras", job.in_double ? finish_cameras<double> : finish_cameras<float>,
        job.cameras, kThreads, launch, job, pieces, scratch, launch.counts);
}

void run(const FoldJob& job, const Launch& launch) {
  start("fold limits", fold_limits, ceil_div(job.cameras, kWarp), kWarp, launch, job);
}

}  // namespace numguard::cuda
