#include "core/project.h"
#include "core/unproject.h"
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
  Pack<C> p[3] = {};
  if (NG_LIKELY(lanes == Pack<C>::kLanes && from.are_rows(float_size(dtype)))) {
    from.width == 2 ? load_rows<2>(from.data, dtype, p) : load_rows<3>(from.data, dtype, p);
  } else {
    const auto axis = [&](int i) NG_LAMBDA {
      return load_place<C>(from.data + i * from.coordinate_stride, dtype, from.lane_stride, lanes);
    };
    p[0] = axis(0), p[1] = axis(1);
    if (from.width == 3) p[2] = axis(2);
  }
  return {p[0], p[1], p[2]};
}

template <class C>
NG_INLINE void store_points(Point<Pack<C>> point, const Lanes& to, DType dtype, int64_t lanes) {
  const Pack<C> p[] = {point.x, point.y, point.z};
  const int size = float_size(dtype);
  if (NG_LIKELY(lanes == Pack<C>::kLanes && to.are_rows(size)))
    return to.width == 2 ? store_rows<2>(p, to.data, dtype) : store_rows<3>(p, to.data, dtype);
  scatter_lanes(p[0], to.data, dtype, to.lane_stride, lanes);
  scatter_lanes(p[1], to.data + size, dtype, to.lane_stride, lanes);
  if (to.width == 3) scatter_lanes(p[2], to.data + 2 * size, dtype, to.lane_stride, lanes);
}

// A series of packs that share their cameras.
struct Packs {
  Lanes in, incoming, out, depth, by_depth, mask;
  int64_t packs, lanes, first;

  // With `across`, a lane is a camera and a pack is one point of each; else a lane is a point.
  Packs(const ProjectJob& job, int64_t camera, int64_t point, bool across, int64_t packs,
        int64_t lanes)
      : packs(packs), lanes(lanes), first(camera * job.points + point) {
    const auto place = [&](const PointArray& array, int width) {
      return Lanes{array.data ? array.address(camera, point) : nullptr,
                   across ? array.camera_stride : array.point_stride, array.coordinate_stride,
                   array.data ? array.point_stride * (across ? 1 : lanes) : 0, width};
    };
    in = place(job.in, job.in_width()), incoming = place(job.incoming, job.result_width());
    out = place(job.out, job.out_width());
    depth = place(job.depth, 1), by_depth = place(job.by_depth, 1);
    mask = place({reinterpret_cast<char*>(job.mask), job.points, 1, 0}, 1);
  }
};

template <class Rule, bool kBackward, class V, class C = Scalar<V>>
void run_series(const ProjectJob& job, const InverseCamera<V>& camera, Packs series, V* sums,
                Counts& counts) {
  const ProjectForm form = job.form;
  const ProjectOptions<C> options = job.options<C>();
  const DType dtype = sizeof(C) == 8 ? DType::kFloat64 : job.dtype;  // see `run_widened`
  const int64_t lanes = series.lanes;
  Lanes &depth = series.depth, &by_depth = series.by_depth;
  Tally tally;
  tally.use_lanes(lanes);
  tally.position = series.first, tally.lane_step = series.mask.lane_stride;
  const int64_t advance = series.mask.lane_stride == 1 ? lanes : 1;
  for (int64_t pack = 0; pack < series.packs; ++pack) {
    Point<V> given = load_points<C>(series.in, dtype, lanes);
    if (Rule::kInverse && depth.data)
      given.z = load_place<C>(depth.data, dtype, depth.lane_stride, lanes),
      depth.data += depth.step;
    const Rule rule(form, options, camera, given);
    if constexpr (kBackward) {
      const Point<V> incoming = load_points<C>(series.incoming, dtype, lanes);
      const Point<V> gradient =
          rule.backward(incoming, sums, series.out.data || by_depth.data, tally);
      if (series.out.data) store_points(gradient, series.out, dtype, lanes);
      if (Rule::kInverse && by_depth.data) {
        store_lanes(gradient.z, by_depth.data, dtype, by_depth.lane_stride, lanes);
        by_depth.data += by_depth.step;
      }
      series.incoming.data += series.incoming.step;
    } else {
      store_points(rule.result(tally), series.out, dtype, lanes);
      if (series.mask.data)
        store_mask(rule.mask(), series.mask.data, series.mask.lane_stride, lanes);
      series.mask.data += series.mask.step, tally.position += advance;
    }
    series.in.data += series.in.step, series.out.data += series.out.step;
  }
  counts.join(tally.counts);
}

template <class V, LensSet kSet>
auto loop_for(const ProjectJob& job) {
  using Forth = Projection<V, kSet>;
  using Back = Unprojection<V, kSet>;
  if (job.inverse) return job.backward ? run_series<Back, true, V> : run_series<Back, false, V>;
  return job.backward ? run_series<Forth, true, V> : run_series<Forth, false, V>;
}

// Some packs of one array of narrower numbers, as dense rows of doubles.
struct Widened64 {
  static constexpr int kPacks = 32;
  alignas(kBytes) double numbers[kPacks * 3 * Pack<double>::kLanes];

  Lanes in_place_of(const Lanes& array, int64_t lanes) {
    const int64_t row = array.width * sizeof(double);
    return !array.data ? array
                       : Lanes{reinterpret_cast<char*>(numbers), row, 8, row * lanes, array.width};
  }

  // Copies one way or the other, and moves `array` on.
  template <bool kWrites>
  void exchange(Lanes& array, DType dtype, int64_t packs, int64_t lanes) {
    if (!array.data) return;
    with_float_type(dtype, [&](auto stored) NG_LAMBDA {
      using T = decltype(stored);
      const auto copy = [](T& narrower, double& wide) NG_LAMBDA {
        kWrites ? void(narrower = narrow<T>(wide)) : void(wide = widen(narrower));
      };
      const int64_t count = packs * lanes * array.width;
      double* __restrict const wide = numbers;
      if (array.are_rows(sizeof(T)) && array.step == lanes * array.lane_stride) {
        T* __restrict const run = reinterpret_cast<T*>(array.data);
        for (int64_t i = 0; i < count; ++i) copy(run[i], wide[i]);
        return;
      }
      for (int64_t pack = 0, i = 0; pack < packs; ++pack) {
        for (int64_t lane = 0; lane < lanes; ++lane) {
          char* const point = array.data + pack * array.step + lane * array.lane_stride;
          for (int axis = 0; axis < array.width; ++axis)
            copy(at<T>(point + axis * array.coordinate_stride), wide[i++]);
        }
      }
    });
    array.data += packs * array.step;
  }
};

// For narrower points under a float64 transform: calls `run(piece)` on copies in double.
template <class Run>
__attribute__((noinline)) void run_widened(const ProjectJob& job, Packs series, Run&& run) {
  Widened64 copies[5];
  Lanes Packs::* const arrays[] = {&Packs::in, &Packs::incoming, &Packs::depth, &Packs::out,
                                   &Packs::by_depth};
  while (series.packs > 0) {
    Packs piece = series;
    piece.packs = smaller<int64_t>(series.packs, Widened64::kPacks);
    for (int k = 0; k < 5; ++k)
      piece.*arrays[k] = copies[k].in_place_of(series.*arrays[k], series.lanes);
    for (int k = 0; k < 3; ++k)
      copies[k].exchange<false>(series.*arrays[k], job.dtype, piece.packs, series.lanes);
    run(piece);
    for (int k = 3; k < 5; ++k)
      copies[k].exchange<true>(series.*arrays[k], job.dtype, piece.packs, series.lanes);
    series.packs -= piece.packs, series.mask.data += piece.packs * series.mask.step;
    series.first += piece.packs * (series.mask.lane_stride == 1 ? series.lanes : 1);
  }
}

template <class V>
void run_series(const ProjectJob& job, const InverseCamera<V>& camera, const Packs& series,
                V (&sums)[kSlots], Counts& counts) {
  for (int i = 0; job.form.camera_gradients && i < kSlots; ++i) sums[i] = V(0);
  const bool bends = job.form.lens != kNoLens;
  const auto loop = bends ? loop_for<V, kAllLenses>(job) : loop_for<V, kNoLenses>(job);
  const auto run = [&](const Packs& piece) { loop(job, camera, piece, sums, counts); };
  if (job.in_double && job.dtype != DType::kFloat64) return run_widened(job, series, run);
  run(series);
}

template <class V>
void inspect(const ProjectJob& job, InverseCamera<V>& camera) {
  Camera<V>& plain = camera;
  const bool bends = job.form.lens != kNoLens;
  bends ? plain.template inspect<kAllLenses>(job.form)
        : plain.template inspect<kNoLenses>(job.form);
  if (job.inverse) camera.invert(job.form);
}

template <class C>
void run_points(const ProjectJob& job, int64_t index, Span span, double* totals, Counts& counts) {
  using V = Pack<C>;
  InverseCamera<V> camera;
  for (int i = 0; i < kSlots; ++i) camera.slot[i] = V(job.slot<C>(index, i));
  inspect(job, camera);
  for (int64_t begin = span.begin; begin < span.end;) {
    const int64_t count = smaller(kSumBlock, span.end - begin),
                  lanes = smaller<int64_t>(count, V::kLanes);
    const int64_t packs = larger<int64_t>(count / V::kLanes, 1);
    V sums[kSlots];
    run_series(job, camera, Packs(job, index, begin, false, packs, lanes), sums, counts);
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
  InverseCamera<V> camera;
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
    inspect(job, camera);
    V sums[kSlots];
    run_series(job, camera, Packs(job, begin, 0, true, job.points, lanes), sums, counts);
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
  (job.in_double ? run_points<double> : run_points<float>)(job, camera, span, sums, counts);
}

void project_cameras(const ProjectJob& job, Span span, Counts& counts) {
  (job.in_double ? run_cameras<double> : run_cameras<float>)(job, span, counts);
}

}  // namespace numguard::cpu::NG_ISA
