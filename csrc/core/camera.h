// A camera, and the job that takes points through it in either direction.
#pragma once

#include "core/lens.h"
#include "core/loop.h"

namespace numguard {

// A camera is one row of numbers. A focal length and principal point take their places in the
// 4 x 4 matrix. Its last number is 1, as is the pose's. Whatever else the caller left out is 0.
enum Slot {
  kPose = 0,
  kLastPoseRow = kPose + 12,
  kMatrix = 16,
  kFocalX = kMatrix,
  kCentreX = kMatrix + 2,
  kFocalY = kMatrix + 5,
  kCentreY = kMatrix + 6,
  kLastRow = kMatrix + 12,
  kFoldLimit = kMatrix + 16,
  // In a row of gradients this slot turns NaN if an incoming gradient was not finite.
  kIncomingProbe = kFoldLimit,
  kLens,
  kSlots = kLens + kLensCoefficients,
};

// How far the last row of a pose may be from (0, 0, 0, 1), as after an inversion in float32.
constexpr double kPoseRounding = 0x1p-17;

// Unlike `&&`, this works out every test first, so a GPU takes no branch for each.
template <class M, class... More>
NG_INLINE M all_of(M first, More... more) {
  return (first && ... && more);
}

template <class V>
NG_INLINE Mask<V> ends_a_pose(const V* row) {
  return magnitude(row[0]) + magnitude(row[1]) + magnitude(row[2]) + magnitude(row[3] - V(1)) <=
         V(kPoseRounding);
}

enum class Intrinsics { kNone, kFocal, kMatrix };

struct ProjectForm {
  bool has_pose;
  Intrinsics intrinsics;
  int lens;  // its place in kLensModels, or kNoLens
  bool is_wide;
  bool sees_behind;  // whether the angle from the axis limits a ray, and not the sign of z
  bool has_depth;    // in the result of a projection, or the input of its inverse
  bool has_image_size;
  bool gradient_wanted, camera_gradients;
};

template <class C>
struct ProjectOptions {
  Range<C> range;
  C eps, near, fill, least_cosine, width, height, nearest_seen;
};

// Points, or their results or gradients: (cameras, points, coordinates), with strides in bytes.
struct PointArray {
  char* data;
  int64_t camera_stride, point_stride, coordinate_stride;

  NG_INLINE char* address(int64_t camera, int64_t point) const {
    return data + camera * camera_stride + point * point_stride;
  }
};

// Where one slot of each camera is kept, or of its gradient, which has the type of the arithmetic.
struct SlotArray {
  char* data;
  int64_t stride;
};

struct ProjectJob {
  ProjectForm form;
  bool inverse, backward;
  bool in_double;  // the arithmetic, for float64 points or a float64 transform
  DType dtype;
  int64_t cameras, points;
  PointArray in, incoming, out;  // `out` is contiguous, and in backward it may be null
  PointArray depth, by_depth;    // of the inverse, where they are the third coordinate
  bool* mask;
  SlotArray slots[kSlots], slot_gradients[kSlots];
  DType stored[kSlots];
  double constant[kSlots];  // for a slot with no array
  double eps, near, fill, least_cosine, width, height;
  double nearest_seen;  // the depth up to which a valid point is not in the image

  NG_INLINE int in_width() const { return inverse ? 2 : 3; }
  NG_INLINE int result_width() const { return inverse || form.has_depth ? 3 : 2; }
  NG_INLINE int out_width() const { return backward ? in_width() : result_width(); }

  template <class C>
  NG_INLINE ProjectOptions<C> options() const {
    Range<C> range = range_of<C>(dtype);
    // A double becomes a float on its way to a narrower type, and may be rounded up there.
    if (sizeof(C) == 8 && dtype != DType::kFloat64)
      range.limit = smaller<double>(range.limit, 0x1p128) * (1 - 0x1p-25);
    return {range, C(eps), C(near), C(fill), C(least_cosine), C(width), C(height), C(nearest_seen)};
  }

  template <class C>
  NG_INLINE C slot(int64_t camera, int index) const {
    const SlotArray& array = slots[index];
    if (array.data) return load_float<C>(array.data + camera * array.stride, stored[index]);
    return static_cast<C>(constant[index]);
  }

  // `total` is a finished sum over the camera's points, and `probe` its kIncomingProbe.
  template <class C, class Tally>
  NG_INLINE void store_slot_gradient(int64_t camera, int index, double total, double probe,
                                     Tally& tally) const {
    const SlotArray& array = slot_gradients[index];
    if (!array.data) return;
    const Range<C> range = range_of<C>(sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32);
    at<C>(array.data + camera * array.stride) = saturate(C(total), probe == 0, range, tally);
  }
};

template <class V>
struct Camera {
  V slot[kSlots + kDerivedNumbers];
  V probe;  // 0, or NaN if any number of the camera is not finite
  // Both matrices must end in the row (0, 0, 0, 1). Beside a lens the second holds only intrinsics.
  Mask<V> usable;

  template <LensSet kSet>
  NG_INLINE void inspect(const ProjectForm& form) {
    probe = V(0);
    NG_UNROLL
    for (int i = 0; i < (kSet == kNoLenses ? kLens : kSlots); ++i) {
      if (i != kFoldLimit) probe = multiply_add(slot[i], V(0), probe);
    }
    const V *const m = slot + kMatrix, zero(0);
    usable = probe == zero && ends_a_pose(slot + kLastPoseRow);
    if (form.intrinsics == Intrinsics::kMatrix)
      usable = usable && m[12] == zero && m[13] == zero && m[14] == zero && m[15] == V(1);
    if constexpr (kSet != kNoLenses) {
      if (form.intrinsics == Intrinsics::kMatrix) {
        usable = usable && m[8] == zero && m[9] == zero && m[10] == V(1) && m[3] == zero &&
                 m[7] == zero && m[11] == zero;
      }
      with_lens<V, kSet>(form.lens,
                         [&](auto tag) NG_LAMBDA { decltype(tag)::Type::prepare(slot + kLens); });
    }
  }
};

template <class V>
NG_INLINE V dot(Point<V> a, Point<V> b) {
  return a.x * b.x + a.y * b.y + a.z * b.z;
}

template <class V>
NG_INLINE Point<V> cross(Point<V> a, Point<V> b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

template <class V>
NG_INLINE V largest_of(Point<V> p) {
  return maximum(maximum(magnitude(p.x), magnitude(p.y)), magnitude(p.z));
}

template <class V, class O>
NG_INLINE Mask<V> lies_in_image(const ProjectForm& form, const O& options, Point<V> pixel) {
  if (!form.has_image_size) return !Mask<V>{};
  return all_of(pixel.x >= V(0), pixel.x < V(options.width), pixel.y >= V(0),
                pixel.y<V(options.height), pixel.z> V(options.nearest_seen));
}

// What backward needs in both directions. An invalid point's intermediates may be NaN, so its terms
// are dropped, not multiplied by 0.
template <class V>
struct Pullback {
  using C = Scalar<V>;
  const ProjectForm& form;
  V* sums;
  bool all_pass;
  Mask<V> incoming_finite{}, saturated{};

  NG_INLINE V where(Mask<V> mask, V value) const {
    return NG_LIKELY(all_pass) ? value : keep_if(mask, value);
  }

  NG_INLINE void add(int index, V term, Mask<V> mask) const {
    if (!form.camera_gradients) return;
    if constexpr (sizeof(V) == sizeof(C)) {
      if (mask) sums[index] += term;  // one predicated instruction on a GPU
    } else {
      sums[index] = sums[index] + where(mask, term);
    }
  }

  NG_INLINE void add(int index, V a, V b, Mask<V> mask) const {
    if constexpr (sizeof(V) == sizeof(C)) {
      if (form.camera_gradients && mask) sums[index] = multiply_add(a, b, sums[index]);
    } else {
      add(index, a * b, mask);
    }
  }

  NG_INLINE void note_incoming(Point<V> g, Mask<V> mask) {
    const V probe = multiply_add(g.x, V(0), multiply_add(g.y, V(0), g.z * V(0)));
    add(kIncomingProbe, probe, mask), incoming_finite = probe == V(0);
  }

  // A point counts once, however many of its numbers saturate.
  struct AnyRepair {
    Mask<V>& seen;
    NG_INLINE void add(Reason, Mask<V> mask) { seen = seen || mask; }
  };

  NG_INLINE void bound(Point<V>& by, const Range<C>& range) {
    if (NG_LIKELY(all(magnitude(by.x) + magnitude(by.y) + magnitude(by.z) < V(range.limit))))
      return;
    AnyRepair repaired{saturated};
    by = {saturate(by.x, incoming_finite, range, repaired),
          saturate(by.y, incoming_finite, range, repaired),
          saturate(by.z, incoming_finite, range, repaired)};
  }

  // Saturating before each matrix keeps its zeros from turning an overflow into NaN.
  NG_INLINE void bound(Point<V>& by) {
    bound(by, range_of<C>(sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32));
  }

  template <class Tally>
  NG_INLINE void count(Tally& tally) const {
    if (!NG_LIKELY(!any(saturated))) tally.add(kSaturatedGradient, saturated);
  }
};

}  // namespace numguard
