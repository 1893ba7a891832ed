// A block works on one camera, and a thread on a group of points: three packets, which it
// transposes in registers. Camera gradients are summed in a fixed order, without atomics.
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

constexpr int64_t kFewPoints = 32;        // below this a thread takes a whole camera
constexpr int64_t kSummingBlocks = 1024;  // each pays for a reduction, so they loop instead

template <class T>
constexpr int kGroup = sizeof(T) == 8 ? 2 : 4;

// Some consecutive points of one camera. Only those from `begin` to `end` exist.
template <class T>
struct Group {
  static constexpr int kSize = kGroup<T>;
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
          number(i, axis) = at<T>(start + i * array.point_stride + axis * array.coordinate_stride);
      }
    }
    NG_UNROLL
    for (int i = 0; i < kSize; ++i)
      points[i] = {widen(number(i, 0)), widen(number(i, 1)), kWidth == 3 ? widen(number(i, 2)) : 0};
  }

  template <int kWidth>
  NG_DEVICE void write(const PointArray& array, const Point<C> (&points)[kSize]) const {
    P packets[kWidth];
    NG_UNROLL
    for (int n = 0; n < kSize * kWidth; ++n) {
      const Point<C>& point = points[n / kWidth];
      packets[n / kSize].item[n % kSize] = narrow<T>(n % kWidth == 0   ? point.x
                                                     : n % kWidth == 1 ? point.y
                                                                       : point.z);
    }
    char* const start = array.address(camera, first);
    if (is_packed(array, kWidth)) {
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i) store(start + i * sizeof(P), packets[i]);
    } else {
      NG_UNROLL
      for (int n = 0; n < kSize * kWidth; ++n) {
        if (has(n / kWidth)) at<T>(start + n * sizeof(T)) = packets[n / kSize].item[n % kSize];
      }
    }
  }
};

template <class T, bool kBends, bool kBackward>
NG_DEVICE void do_group(const ProjectJob& job, const Camera<Widened<T>>& camera,
                        const Group<T>& group, Widened<T>* sums, Tally& tally) {
  using C = Widened<T>;
  const ProjectOptions<C> options = job.options<C>();
  Point<C> points[kGroup<T>], incoming[kGroup<T>];
  group.template read<3>(job.in, points);
  if (kBackward && job.form.keep_depth) group.template read<3>(job.incoming, incoming);
  if (kBackward && !job.form.keep_depth) group.template read<2>(job.incoming, incoming);
  NG_UNROLL
  for (int i = 0; i < kGroup<T>; ++i) {
    if (!group.has(i)) continue;
    const Projection<C, kBends> projection(job.form, options, camera, points[i]);
    if constexpr (kBackward) {
      points[i] = projection.backward(incoming[i], sums, job.out.data, tally);
    } else {
      points[i] = projection.result(tally);
      if (job.mask) job.mask[group.camera * job.points + group.first + i] = projection.valid;
    }
  }
  if (!job.out.data) return;
  kBackward || job.form.keep_depth ? group.template write<3>(job.out, points)
                                   : group.template write<2>(job.out, points);
}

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

template <class T, bool kBends, bool kBackward>
__global__ void __launch_bounds__(kThreads, 1)
    project_points(const __grid_constant__ ProjectJob job, Extent pieces, double* scratch,
                   Counter* counts) {
  using C = Widened<T>;
  __shared__ Camera<C> camera;
  const int64_t index = pieces.quotient(block_index()), piece = block_index() - index * pieces.size;
  for (int i = thread_index(); i < kSlots; i += block_size())
    camera.slot[i] = job.slot<C>(index, i);
  barrier();  // the camera is loaded
  if (thread_index() == 0) camera.inspect(job.form);
  barrier();  // the camera is inspected

  C sums[kSlots] = {};
  Tally tally;
  // Groups start where a contiguous batch is aligned, which need not be where this camera starts.
  const int64_t lead = index * job.points & (kGroup<T> - 1),
                step = pieces.size * block_size() * kGroup<T>;
  for (int64_t first = (piece * block_size() + thread_index()) * kGroup<T> - lead;
       first < job.points; first += step) {
    const int begin = first < 0 ? -first : 0, end = smaller<int64_t>(kGroup<T>, job.points - first);
    do_group<T, kBends, kBackward>(job, camera, {index, first, begin, end}, sums, tally);
  }
  if (kBackward && job.form.camera_gradients)
    store_block_sums(sums, job, scratch + block_index() * kSlots);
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
    const Projection<C, kBends> projection(job.form, options, camera, read(job.in, true));
    const Point<C> out = kBackward ? projection.backward(read(job.incoming, job.form.keep_depth),
                                                         sums, job.out.data, tally)
                                   : projection.result(tally);
    if (job.mask) job.mask[index * job.points + point] = projection.valid;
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

template <class T, bool kBends, bool kBackward>
void launch_projection(const ProjectJob& job, double* scratch, const Launch& launch) {
  using C = Widened<T>;
  if (job.points < kFewPoints) {
    return start(project_cameras<C, kBends, kBackward>, ceil_div(job.cameras, kThreads), kThreads,
                 launch, job, launch.counts);
  }
  const int64_t groups = ceil_div(job.points + kGroup<T> - 1, kGroup<T>);
  const int threads = smaller<int64_t>(kThreads, ceil_div(groups, kWarp) * kWarp);
  int64_t pieces = ceil_div(groups, threads);
  if (job.form.camera_gradients) pieces = smaller(pieces, summing_pieces(job.cameras));
  start(project_points<T, kBends, kBackward>, job.cameras * pieces, threads, launch, job,
        Extent::of(pieces), scratch, launch.counts);
  if (job.form.camera_gradients)
    start(finish_cameras<C>, job.cameras, kThreads, launch, job, pieces, scratch, launch.counts);
}

}  // namespace

int64_t project_scratch(int64_t cameras, int64_t points) {
  return points < kFewPoints ? 0 : cameras * summing_pieces(cameras) * kSlots;
}

void run(const ProjectJob& job, double* scratch, const Launch& launch) {
  with_float_type(job.dtype, [&](auto stored) {
    using T = decltype(stored);
    const bool bends = job.form.lens != Lens::kNone;
    const auto forward =
        bends ? launch_projection<T, true, false> : launch_projection<T, false, false>;
    const auto backward =
        bends ? launch_projection<T, true, true> : launch_projection<T, false, true>;
    (job.backward ? backward : forward)(job, scratch, launch);
  });
}

void run(const FoldJob& job, const Launch& launch) {
  start(fold_limits, ceil_div(job.cameras, kWarp), kWarp, launch, job);
}

}  // namespace numguard::cuda
