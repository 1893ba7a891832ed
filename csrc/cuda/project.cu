// A block works on one camera, and a thread on a group of points: three packets, which it
// transposes in registers. Camera gradients are summed in a fixed order, without atomics.
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

constexpr int64_t kFewPoints = 32;        // below this a thread takes a whole camera
constexpr int64_t kSummingBlocks = 1024;  // each pays for a reduction, so they loop instead

// What a kernel is compiled for. Each step takes more registers, so fewer threads are in flight.
enum Tier {
  kPlain,    // at most a focal length and a principal point
  kLinear,   // also a pose or a matrix
  kSumming,  // also their gradients
  kBent,     // also a lens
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
    return begin == 0 && end == kSize && array.coordinate_stride == sizeof(T) &&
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
      points[i] = {widen(number(i, 0)), widen(number(i, 1)), kWidth == 3 ? widen(number(i, 2)) : 0};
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

template <class C>
NG_DEVICE void store_block_sums(const C (&sums)[kSlots], const ProjectJob& job, double* totals) {
  __shared__ C by_warp[kThreads / kWarp][kSlots];
  NG_UNROLL
  for (int i = 0; i < kSlots; ++i) {
    const C sum = job.slot_gradients[i].data || i == kIncomingProbe ? reduce_warp(sums[i]) : 0;
    if (thread_index() % kWarp == 0) by_warp[thread_index() / kWarp][i] = sum;
  }
  barrier();  // every warp has written its sums
  for (int i = thread_index(); i < kSlots; i += block_size()) {
    double total = 0;
    for (int warp = 0; warp < block_size() / kWarp; ++warp) total += by_warp[warp][i];
    totals[i] = total;
  }
}

// A plain camera is four numbers in registers. Any other lies in shared memory.
template <Tier kTier, class C>
NG_DEVICE void load_camera(const ProjectJob& job, const ProjectForm& form, int64_t index,
                           Camera<C>& camera) {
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
    if (thread_index() == 0) camera.inspect(form);
    barrier();  // the camera is inspected
  }
}

template <class T, Tier kTier, bool kBackward>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    project_points(const __grid_constant__ ProjectJob job,
                   const __grid_constant__ ProjectOptions<Widened<T>> options, Extent pieces,
                   double* scratch, Counter* counts) {
  using C = Widened<T>;
  constexpr int kSize = kGroup<T, kTier>;
  ProjectForm form = job.form;
  if (kTier == kPlain) form.has_pose = false;
  if (kTier == kPlain && form.intrinsics != Intrinsics::kNone) form.intrinsics = Intrinsics::kFocal;
  if (kTier < kSumming || !kBackward) form.camera_gradients = false;
  __shared__ Camera<C> shared_camera;
  Camera<C> own_camera;
  Camera<C>& camera = kTier == kPlain ? own_camera : shared_camera;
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
    group.template read<3>(job.in, points);
    if (kBackward && form.keep_depth) group.template read<3>(job.incoming, incoming);
    if (kBackward && !form.keep_depth) group.template read<2>(job.incoming, incoming);
    if (starts) load_camera<kTier>(job, form, index, camera);  // while the points are on their way

    const auto transformed = [&](int i, Point<C> point, Point<C> gradient) {
      if (!group.has(i)) return point;
      const Projection<C, kTier == kBent> projection(form, options, camera, point);
      if constexpr (kBackward) return projection.backward(gradient, sums, job.out.data, tally);
      tally.position = index * job.points + first + i;
      if (job.mask) store(reinterpret_cast<char*>(job.mask + tally.position), projection.valid);
      return projection.result(tally);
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
      kBackward || form.keep_depth ? group.template write<3>(job.out, points)
                                   : group.template write<2>(job.out, points);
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
  for (int slot = thread_index() / kWarp; slot < kFoldLimit; slot += kThreads / kWarp) {
    const double sum = total(slot);
    if (lane == 0) job.store_slot_gradient<C>(block_index(), slot, sum, probe, tally);
  }
  tally.flush(counts);
}

template <class C, bool kBends, bool kBackward>
NG_DEVICE void do_camera(const ProjectJob& job, int64_t index, Tally& tally) {
  Camera<C> camera;
  NG_UNROLL
  for (int i = 0; i < kSlots; ++i) camera.slot[i] = job.slot<C>(index, i);
  camera.inspect(job.form);
  const ProjectOptions<C> options = job.options<C>();
  C sums[kSlots] = {};
  NG_NO_UNROLL
  for (int64_t point = 0; point < job.points; ++point) {
    const auto read = [&](const PointArray& array, bool has_z) {
      const auto axis = [&](int i) {
        return load_float<C>(array.address(index, point) + i * array.coordinate_stride, job.dtype);
      };
      return Point<C>{axis(0), axis(1), has_z ? axis(2) : 0};
    };
    tally.position = index * job.points + point;
    const Projection<C, kBends> projection(job.form, options, camera, read(job.in, true));
    const Point<C> out = kBackward ? projection.backward(read(job.incoming, job.form.keep_depth),
                                                         sums, job.out.data, tally)
                                   : projection.result(tally);
    if (job.mask) job.mask[tally.position] = projection.valid;
    if (!job.out.data) continue;
    char* const to = job.out.address(index, point);
    store_number(to, job.dtype, out.x),
        store_number(to + job.out.coordinate_stride, job.dtype, out.y);
    if (kBackward || job.form.keep_depth)
      store_number(to + 2 * job.out.coordinate_stride, job.dtype, out.z);
  }
  NG_UNROLL
  for (int i = 0; kBackward && i < kFoldLimit; ++i)
    job.store_slot_gradient<C>(index, i, sums[i], sums[kIncomingProbe], tally);
}

template <class C, bool kBends, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    project_cameras(const __grid_constant__ ProjectJob job, Counter* counts) {
  Tally tally;
  const int64_t index = block_index() * kThreads + thread_index();
  if (index < job.cameras) do_camera<C, kBends, kBackward>(job, index, tally);
  tally.flush(counts);
}

__global__ void __launch_bounds__(kWarp) fold_limits(const __grid_constant__ FoldJob job) {
  const int64_t camera = block_index() * kWarp + thread_index();
  if (camera < job.cameras) job.solve(camera);
}

int64_t summing_pieces(int64_t cameras) {
  return larger<int64_t>(kSummingBlocks / larger<int64_t>(cameras, 1), 1);
}

template <class T, Tier kTier, bool kBackward>
void launch_points(const ProjectJob& job, double* scratch, const Launch& launch) {
  using C = Widened<T>;
  constexpr int kSize = kGroup<T, kTier>;
  const int64_t groups = ceil_div(job.points + kSize - 1, kSize);
  const int threads = smaller<int64_t>(kThreads, ceil_div(groups, kWarp) * kWarp);
  int64_t pieces = ceil_div(groups, threads);
  if (job.form.camera_gradients) pieces = smaller(pieces, summing_pieces(job.cameras));
  const char* const names[] = {"plain points", "linear points", "summing points", "bent points"};
  start(names[kTier], project_points<T, kTier, kBackward>, job.cameras * pieces, threads, launch,
        job, job.options<C>(), Extent::of(pieces), scratch, launch.counts);
  if (job.form.camera_gradients)
    start("finish cameras", finish_cameras<C>, job.cameras, kThreads, launch, job, pieces, scratch,
          launch.counts);
}

template <class T, bool kBackward>
void launch_projection(const ProjectJob& job, double* scratch, const Launch& launch) {
  using C = Widened<T>;
  const ProjectForm& form = job.form;
  const bool bends = form.lens != Lens::kNone;
  if (job.points < kFewPoints && job.cameras > 1) {
    return start("cameras",
                 bends ? project_cameras<C, true, kBackward> : project_cameras<C, false, kBackward>,
                 ceil_div(job.cameras, kThreads), kThreads, launch, job, launch.counts);
  }
  if (bends) return launch_points<T, kBent, kBackward>(job, scratch, launch);
  if constexpr (kBackward) {
    if (form.camera_gradients) return launch_points<T, kSumming, true>(job, scratch, launch);
  }
  if (form.has_pose || form.intrinsics == Intrinsics::kMatrix)
    return launch_points<T, kLinear, kBackward>(job, scratch, launch);
  launch_points<T, kPlain, kBackward>(job, scratch, launch);
}

}  // namespace

int64_t scratch_bytes(const ProjectJob& job) {
  if (!job.form.camera_gradients || (job.points < kFewPoints && job.cameras > 1)) return 0;
  return job.cameras * summing_pieces(job.cameras) * kSlots * sizeof(double);
}

void run(const ProjectJob& job, char* scratch, const Launch& launch) {
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    (job.backward ? launch_projection<T, true>
                  : launch_projection<T, false>)(job, reinterpret_cast<double*>(scratch), launch);
  });
}

void run(const FoldJob& job, const Launch& launch) {
  start("fold limits", fold_limits, ceil_div(job.cameras, kWarp), kWarp, launch, job);
}

}  // namespace numguard::cuda
