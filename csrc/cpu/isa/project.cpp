#include "cpu/isa/access.h"
#include "cpu/isa/interleave.h"
#include "cpu/isa/loops.h"
#include "cpu/isa/math.h"

namespace numguard::cpu::NG_ISA {
namespace {

// Lanes sum a camera's gradient over this many points before it goes into a double.
constexpr int64_t kSumBlock = 2048;

// Where the lanes of one array lie.
struct Lanes {
  char* data;
  int64_t lane_stride, coordinate_stride, step;  // `step` leads to the next pack
  int width;

  NG_INLINE bool are_rows(int64_t size) const {
    return coordinate_stride == size && lane_stride == width * size;
  }
};

template <class C>
NG_INLINE Point<Pack<C>> load_points(const Lanes& from, DType dtype, int64_t lanes) {
  using V = Pack<C>;
  return with_storage<C>(dtype, [&](auto stored) NG_LAMBDA -> Point<V> {
    using T = decltype(stored);
    const auto pack = [&](int i)
                          NG_LAMBDA { return load_pack<T>(from.data + i * V::kLanes * sizeof(T)); };
    if (NG_LIKELY(lanes == V::kLanes && from.are_rows(sizeof(T)))) {
      prefetch(from.data, kPrefetchBytes), prefetch(from.data, kPrefetchBytes + 64);
      if (from.width == 2)
        return {coordinate_of_two<0>(pack(0), pack(1)), coordinate_of_two<1>(pack(0), pack(1)),
                V(0)};
      const V rows[] = {pack(0), pack(1), pack(2)};
      return {coordinate<0>(rows), coordinate<1>(rows), coordinate<2>(rows)};
    }
    const auto axis = [&](int i) NG_LAMBDA {
      const char* const start = from.data + i * from.coordinate_stride;
      if (from.lane_stride == 0) return V(widen(at<T>(start)));  // as the gradient of a sum is
      if (lanes == V::kLanes && from.lane_stride == sizeof(T)) return load_pack<T>(start);
      return gather_lanes<C>(start, dtype, from.lane_stride, lanes);
    };
    return {axis(0), axis(1), from.width == 3 ? axis(2) : V(0)};
  });
}

template <class C>
NG_INLINE void store_points(Point<Pack<C>> p, const Lanes& to, DType dtype, int64_t lanes) {
  with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    using T = decltype(stored);
    const auto pack = [&](int i, Pack<C> value) NG_LAMBDA {
      store_pack<T>(to.data + i * Pack<C>::kLanes * sizeof(T), value);
    };
    if (!NG_LIKELY(lanes == Pack<C>::kLanes && to.are_rows(sizeof(T)))) {
      scatter_lanes(p.x, to.data, dtype, to.lane_stride, lanes);
      scatter_lanes(p.y, to.data + sizeof(T), dtype, to.lane_stride, lanes);
      if (to.width == 3) scatter_lanes(p.z, to.data + 2 * sizeof(T), dtype, to.lane_stride, lanes);
    } else if (to.width == 2) {
      pack(0, rows_of_two<0>(p.x, p.y)), pack(1, rows_of_two<1>(p.x, p.y));
    } else {
      pack(0, rows_of_three<0>(p.x, p.y, p.z)), pack(1, rows_of_three<1>(p.x, p.y, p.z));
      pack(2, rows_of_three<2>(p.x, p.y, p.z));
    }
  });
}

// A series of packs that share their cameras.
struct Series {
  Lanes in, incoming, out, mask;
  int64_t packs, lanes, first;

  // With `across`, a lane is a camera and a pack is one point of each; else a lane is a point.
  Series(const ProjectJob& job, int64_t camera, int64_t point, bool across, int64_t packs,
         int64_t lanes)
      : packs(packs), lanes(lanes), first(camera * job.points + point) {
    const auto place = [&](const PointArray& array, int width) {
      return Lanes{array.data ? array.address(camera, point) : nullptr,
                   across ? array.camera_stride : array.point_stride, array.coordinate_stride,
                   array.data ? array.point_stride * (across ? 1 : lanes) : 0, width};
    };
    const int width = job.form.keep_depth ? 3 : 2;
    in = place(job.in, 3), incoming = place(job.incoming, width);
    out = place(job.out, job.backward ? 3 : width);
    mask = place({reinterpret_cast<char*>(job.mask), job.points, 1, 0}, 1);
  }
};

template <class C, bool kBends, bool kBackward>
void run_series(const ProjectJob& job, const Camera<Pack<C>>& camera, Series series, Pack<C>* sums,
                Counts& counts) {
  using V = Pack<C>;
  const ProjectForm form = job.form;
  const ProjectOptions<C> options = job.options<C>();
  const DType dtype = job.dtype;
  const int64_t lanes = series.lanes;
  Tally tally;
  tally.use_lanes(lanes);
  tally.position = series.first, tally.lane_step = series.mask.lane_stride;
  const int64_t advance = series.mask.lane_stride == 1 ? lanes : 1;
  for (int64_t pack = 0; pack < series.packs; ++pack) {
    const Projection<V, kBends> projection(form, options, camera,
                                           load_points<C>(series.in, dtype, lanes));
    if constexpr (kBackward) {
      const Point<V> incoming = load_points<C>(series.incoming, dtype, lanes);
      const Point<V> gradient = projection.backward(incoming, sums, series.out.data, tally);
      if (series.out.data) store_points(gradient, series.out, dtype, lanes);
      series.incoming.data += series.incoming.step;
    } else {
      store_points(projection.result(tally), series.out, dtype, lanes);
      if (series.mask.data)
        store_mask(projection.valid, series.mask.data, series.mask.lane_stride, lanes);
      series.mask.data += series.mask.step, tally.position += advance;
    }
    series.in.data += series.in.step, series.out.data += series.out.step;
  }
  counts.join(tally.counts);
}

template <class C>
void run_series(const ProjectJob& job, const Camera<Pack<C>>& camera, const Series& series,
                Pack<C> (&sums)[kSlots], Counts& counts) {
  for (int i = 0; job.form.camera_gradients && i < kSlots; ++i) sums[i] = Pack<C>(0);
  const bool bends = job.form.lens != Lens::kNone;
  const auto forward = bends ? run_series<C, true, false> : run_series<C, false, false>;
  const auto backward = bends ? run_series<C, true, true> : run_series<C, false, true>;
  (job.backward ? backward : forward)(job, camera, series, sums, counts);
}

template <class C>
void run_points(const ProjectJob& job, int64_t index, Span span, double* totals, Counts& counts) {
  using V = Pack<C>;
  Camera<V> camera;
  for (int i = 0; i < kSlots; ++i) camera.slot[i] = V(job.slot<C>(index, i));
  camera.inspect(job.form);
  for (int64_t begin = span.begin; begin < span.end;) {
    const int64_t count = smaller(kSumBlock, span.end - begin),
                  lanes = smaller<int64_t>(count, V::kLanes);
    const int64_t packs = larger<int64_t>(count / V::kLanes, 1);
    V sums[kSlots];
    run_series(job, camera, Series(job, index, begin, false, packs, lanes), sums, counts);
    for (int i = 0; job.form.camera_gradients && i < kSlots; ++i) {
      if (job.slot_gradients[i].data || i == kIncomingProbe)
        totals[i] += keep_if(V::Mask::first(lanes), sums[i]).total();
    }
    begin += packs * lanes;
  }
}

template <class C>
void run_cameras(const ProjectJob& job, Span span, Counts& counts) {
  using V = Pack<C>;
  constexpr DType kOwnType = sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32;
  Camera<V> camera;
  for (int i = 0; i < kSlots; ++i) camera.slot[i] = V(job.slot<C>(span.begin, i));
  Tally tally;
  for (int64_t begin = span.begin; begin < span.end; begin += V::kLanes) {
    const int64_t lanes = smaller<int64_t>(V::kLanes, span.end - begin);
    for (int i = 0; i < kSlots; ++i) {
      const SlotArray& array = job.slots[i];
      if (!array.stride) continue;
      C numbers[V::kLanes];
      for (int lane = 0; lane < V::kLanes; ++lane)
        numbers[lane] = job.slot<C>(begin + (lane < lanes ? lane : 0), i);
      camera.slot[i] = load_vector<Vector<C>>(numbers);
    }
    camera.inspect(job.form);
    V sums[kSlots];
    run_series(job, camera, Series(job, begin, 0, true, job.points, lanes), sums, counts);
    tally.use_lanes(lanes);
    for (int i = 0; job.form.camera_gradients && i < kSlots; ++i) {
      const SlotArray& array = job.slot_gradients[i];
      if (!array.data) continue;
      const V gradient =
          saturate(sums[i], sums[kIncomingProbe] == V(0), range_of<C>(kOwnType), tally);
      scatter_lanes(gradient, array.data + begin * array.stride, kOwnType, array.stride, lanes);
    }
  }
  counts.join(tally.counts);
}

}  // namespace

void project_points(const ProjectJob& job, int64_t camera, Span span, double* sums,
                    Counts& counts) {
  (job.dtype == DType::kFloat64 ? run_points<double> : run_points<float>)(job, camera, span, sums,
                                                                          counts);
}

void project_cameras(const ProjectJob& job, Span span, Counts& counts) {
  (job.dtype == DType::kFloat64 ? run_cameras<double> : run_cameras<float>)(job, span, counts);
}

}  // namespace numguard::cpu::NG_ISA
