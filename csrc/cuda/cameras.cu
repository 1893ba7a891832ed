// The camera kernel for any lens, direction, dtype and layout. A thread takes a point at a time:
// all those of its own camera, or its share of those of its block's.
#include "cuda/cameras.h"

#include "core/project.h"
#include "core/unproject.h"

namespace numguard::cuda {
namespace {

// A camera for each thread takes up to 32 KB of shared memory.
template <class C>
constexpr int kCameraThreads = 512 / sizeof(C);
constexpr int kPointsInThread = 8;  // over which a block spreads the cost of its camera

// An odd length keeps the cameras of a warp on different banks.
template <class Device, class C>
struct Padded {
  Device camera;
  C padding[sizeof(Device) / sizeof(C) % 2 + 1];
};

template <class Rule, bool kBackward, class C = typename Rule::C>
__global__ void __launch_bounds__(kCameraThreads<C>, 1)
    one_by_one(const __grid_constant__ ProjectJob job,
               const __grid_constant__ ProjectOptions<C> options, Extent pieces, double* scratch,
               Counter* counts) {
  constexpr int kTeam = kCameraThreads<C>;
  __shared__ Padded<typename Rule::Device, C> cameras[kTeam];
  const bool alone = has_few_points(job);
  const int thread = thread_index();
  const int64_t index = alone ? block_index() * kTeam + thread : pieces.quotient(block_index());
  const bool is_real = index < job.cameras;
  auto& camera = cameras[alone ? thread : 0].camera;
  NG_NO_UNROLL
  for (int i = alone ? 0 : thread; is_real && i < kSlots; i += alone ? 1 : kTeam)
    camera.slot[i] = job.slot<C>(index, i);
  barrier();  // the cameras are loaded
  if (is_real && (alone || thread == 0)) camera.template inspect<Rule::kLenses>(job.form);
  barrier();  // the cameras are inspected

  C sums[kSlots] = {};
  Tally tally;
  NG_NO_UNROLL
  for (int64_t point = alone ? 0 : (block_index() - index * pieces.size) * kTeam + thread;
       is_real && point < job.points; point += alone ? 1 : pieces.size * kTeam) {
    const auto read = [&](const PointArray& array, int axis) {
      return load_float<C>(array.address(index, point) + axis * array.coordinate_stride, job.dtype);
    };
    const auto write = [&](const PointArray& array, int axis, C value) {
      if (array.data)
        store_number(array.address(index, point) + axis * array.coordinate_stride, job.dtype,
                     value);
    };
    const C third = !Rule::kInverse ? read(job.in, 2) : job.depth.data ? read(job.depth, 0) : 0;
    const Rule rule(job.form, options, camera, {read(job.in, 0), read(job.in, 1), third});
    Point<C> out;
    if constexpr (kBackward) {
      const Point<C> incoming = {read(job.incoming, 0), read(job.incoming, 1),
                                 job.result_width() == 3 ? read(job.incoming, 2) : 0};
      out = rule.backward(incoming, sums, job.out.data || job.by_depth.data, tally);
      if (Rule::kInverse) write(job.by_depth, 0, out.z);
    } else {
      tally.position = index * job.points + point, out = rule.result(tally);
      if (job.mask) job.mask[tally.position] = rule.mask();
    }
    write(job.out, 0, out.x), write(job.out, 1, out.y);
    if (job.out_width() == 3) write(job.out, 2, out.z);
  }
  if (kBackward && job.form.camera_gradients) {
    if (!alone) store_block_sums(sums, job, scratch + block_index() * kSlots);
    if (alone && is_real) {
      // Through the camera's own place, so that the loop that stores them need not be unrolled.
      NG_UNROLL
      for (int i = 0; i < kSlots; ++i) camera.slot[i] = sums[i];
      NG_NO_UNROLL
      for (int i = 0; i < kSlots; ++i)
        job.store_slot_gradient<C>(index, i, camera.slot[i], sums[kIncomingProbe], tally);
    }
  }
  tally.flush(counts);
}

template <class C, LensSet kSet>
auto kernel_for(const ProjectJob& job) {
  using Forth = Projection<C, kSet>;
  using Back = Unprojection<C, kSet>;
  if (job.inverse) return job.backward ? one_by_one<Back, true> : one_by_one<Back, false>;
  return job.backward ? one_by_one<Forth, true> : one_by_one<Forth, false>;
}

template <class C>
int64_t launch_for(const ProjectJob& job, double* scratch, const Launch& launch) {
  constexpr int kTeam = kCameraThreads<C>;
  int64_t pieces = ceil_div(job.points, kTeam * kPointsInThread);
  if (job.form.camera_gradients) pieces = smaller(pieces, summing_pieces(job.cameras));
  const bool alone = has_few_points(job);
  start(alone ? "cameras" : "single points",
        job.form.lens == kNoLens ? kernel_for<C, kNoLenses>(job) : kernel_for<C, kAllLenses>(job),
        alone ? ceil_div(job.cameras, kTeam) : job.cameras * pieces, kTeam, launch, job,
        job.options<C>(), Extent::of(pieces), scratch, launch.counts);
  return pieces;
}

}  // namespace

int64_t launch_one_by_one(const ProjectJob& job, double* scratch, const Launch& launch) {
  return (job.in_double ? launch_for<double> : launch_for<float>)(job, scratch, launch);
}

}  // namespace numguard::cuda
