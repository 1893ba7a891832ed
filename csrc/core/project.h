// The rule for projecting one point: pose, division, lens, intrinsics.
#pragma once

#include "core/lens.h"
#include "core/loop.h"

namespace numguard {

// A camera is one row of numbers. A focal length and principal point take their places in the
// 3 x 4 matrix, and whatever the caller left out is 0.
enum Slot {
  kPose = 0,
  kMatrix = 12,
  kFocalX = kMatrix,
  kCentreX = kMatrix + 2,
  kFocalY = kMatrix + 5,
  kCentreY = kMatrix + 6,
  kLens = 24,
  kFoldLimit = kLens + kLensCoefficients,
  kSlots,
  // In a row of gradients this slot turns NaN if an incoming gradient was not finite.
  kIncomingProbe = kFoldLimit,
};

enum class Intrinsics : uint8_t { kNone, kFocal, kMatrix };

struct ProjectForm {
  bool has_pose;
  Intrinsics intrinsics;
  Lens lens;
  bool keep_depth;
  bool camera_gradients;
};

template <class C>
struct ProjectOptions {
  Range<C> range;
  C eps, near, fill;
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
  bool backward;
  DType dtype;
  int64_t cameras, points;
  PointArray in, incoming, out;  // `out` is contiguous, and in backward it may be null
  bool* mask;
  SlotArray slots[kSlots], slot_gradients[kSlots];
  DType stored[kSlots];
  double constant[kSlots];  // for a slot with no array
  double eps, near, fill;

  template <class C>
  NG_INLINE ProjectOptions<C> options() const {
    return {range_of<C>(dtype), C(eps), C(near), C(fill)};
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
  V slot[kSlots];
  V probe;         // 0, or NaN if any number of the camera is not finite
  Mask<V> usable;  // a lens needs a matrix whose last row is (0, 0, 1)

  NG_INLINE void inspect(const ProjectForm& form) {
    probe = V(0);
    NG_UNROLL
    for (int i = 0; i < kFoldLimit; ++i) probe = probe + slot[i] * V(0);
    usable = probe == V(0);
    if (form.lens != Lens::kNone && form.intrinsics == Intrinsics::kMatrix) {
      const V* row = slot + kMatrix + 8;
      usable = usable && row[0] == V(0) && row[1] == V(0) && row[2] == V(1);
    }
  }
};

template <class V>
struct Point {
  V x, y, z;
};

template <class V>
NG_INLINE Point<V> transform(const V* m, Point<V> p) {
  return {m[0] * p.x + m[1] * p.y + m[2] * p.z + m[3], m[4] * p.x + m[5] * p.y + m[6] * p.z + m[7],
          m[8] * p.x + m[9] * p.y + m[10] * p.z + m[11]};
}

// One point on its way through a camera. `kBends` is whether there is a lens.
template <class V, bool kBends>
struct Projection {
  using C = Scalar<V>;
  const ProjectForm& form;
  const ProjectOptions<C>& options;
  const Camera<V>& camera;
  Point<V> world, local, pixel;
  Ray<V> ray, bent;
  Mask<V> valid, folded;

  NG_INLINE bool matrix_comes_first() const {
    return !kBends && form.intrinsics == Intrinsics::kMatrix;
  }

  NG_INLINE Projection(const ProjectForm& form, const ProjectOptions<C>& options,
                       const Camera<V>& camera, Point<V> point)
      : form(form), options(options), camera(camera), world(point) {
    const V* slot = camera.slot;
    local = form.has_pose ? transform(slot + kPose, world) : world;
    const Point<V> seen = matrix_comes_first() ? transform(slot + kMatrix, local) : local;
    bent = ray = {seen.x / seen.z, seen.y / seen.z};
    valid = camera.usable && magnitude(seen.z) > V(options.eps) && seen.z > V(options.near);
    folded = Mask<V>{};
    if constexpr (kBends) {
      with_lens([&](const auto& lens) NG_LAMBDA {
        bent = lens.distorted();
        folded = lens.squared_radius() > slot[kFoldLimit];
        valid = valid && !folded && lens.in_range();
      });
    }
    pixel = {bent.x, bent.y, seen.z};
    if (form.intrinsics != Intrinsics::kNone && !matrix_comes_first()) {
      pixel.x = bent.x * slot[kFocalX], pixel.y = bent.y * slot[kFocalY];
      if (kBends && form.intrinsics == Intrinsics::kMatrix) {
        pixel.x = pixel.x + bent.y * slot[kMatrix + 1],
        pixel.y = pixel.y + bent.x * slot[kMatrix + 4];
      }
      pixel.x = pixel.x + slot[kCentreX], pixel.y = pixel.y + slot[kCentreY];
    }
    valid = valid && fits(pixel.x) && fits(pixel.y) && fits(pixel.z);
  }

  template <class Body>
  NG_INLINE void with_lens(Body&& body) const {
    if (form.lens == Lens::kFisheye) {
      body(FisheyeLens<V>(camera.slot + kLens, ray));
    } else {
      body(PinholeLens<V>(camera.slot + kLens, ray));
    }
  }

  NG_INLINE Mask<V> fits(V value) const { return magnitude(value) < V(options.range.limit); }

  NG_INLINE Mask<V> inputs_finite() const {
    return is_finite(world.x) && is_finite(world.y) && is_finite(world.z) && camera.probe == V(0);
  }

  template <class Tally>
  NG_INLINE Point<V> result(Tally& tally) const {
    if (NG_LIKELY(all(valid))) return pixel;
    const Mask<V> finite = inputs_finite();
    blame(!valid, tally)
        .when(!finite, kNonfiniteInput)
        .when(!camera.usable, kDomain)
        .when(magnitude(pixel.z) <= V(options.eps), kZeroDenominator)
        .when(is_finite(pixel.z) && pixel.z <= V(options.near), kBehindCamera)
        .when(folded, kFoldBack)
        .otherwise(kOverflow);
    const V fill(options.fill);
    return {select(valid, pixel.x, fill), select(valid, pixel.y, fill),
            select(finite && fits(pixel.z), pixel.z, fill)};
  }

  // Returns the point's gradient, and adds the camera's to `sums`. `g.z` is 0 without keep_depth.
  template <class Tally>
  NG_INLINE Point<V> backward(Point<V> g, V* sums, bool is_stored, Tally& tally) const {
    const V* slot = camera.slot;
    const bool all_valid = all(valid);
    const Mask<V> has_depth = all_valid ? valid : inputs_finite() && fits(pixel.z);
    // An invalid point's intermediates may be NaN, so its terms are dropped, not multiplied by 0.
    const auto where = [&](Mask<V> mask, V value) NG_LAMBDA {
      return NG_LIKELY(all_valid) ? value : keep_if(mask, value);
    };
    const auto add = [&](int index, V term, Mask<V> mask) NG_LAMBDA {
      if (!form.camera_gradients) return;
      if constexpr (sizeof(V) == sizeof(C)) {
        if (mask) sums[index] += term;  // one predicated instruction on a GPU
      } else {
        sums[index] = sums[index] + where(mask, term);
      }
    };
    g = {where(valid, g.x), where(valid, g.y), where(has_depth, g.z)};
    const V probe = g.x * V(0) + g.y * V(0) + g.z * V(0);
    add(kIncomingProbe, probe, has_depth);

    Ray<V> by_ray{g.x, g.y};
    if (form.intrinsics != Intrinsics::kNone && !matrix_comes_first()) {
      add(kFocalX, g.x * bent.x, valid), add(kCentreX, g.x, valid);
      add(kFocalY, g.y * bent.y, valid), add(kCentreY, g.y, valid);
      by_ray = {g.x * slot[kFocalX], g.y * slot[kFocalY]};
      if (kBends && form.intrinsics == Intrinsics::kMatrix) {
        add(kMatrix + 1, g.x * bent.y, valid), add(kMatrix + 4, g.y * bent.x, valid);
        by_ray = {by_ray.x + g.y * slot[kMatrix + 4], by_ray.y + g.x * slot[kMatrix + 1]};
      }
    }
    if constexpr (kBends) {
      with_lens([&](const auto& lens) NG_LAMBDA {
        by_ray =
            lens.backward(by_ray, [&](int i, V term) NG_LAMBDA { add(kLens + i, term, valid); });
      });
    }
    Point<V> by{where(valid, by_ray.x / pixel.z), where(valid, by_ray.y / pixel.z),
                g.z - where(valid, (by_ray.x * ray.x + by_ray.y * ray.y) / pixel.z)};

    // Saturating before each matrix keeps its zeros from turning an overflow into NaN.
    Mask<V> saturated{};
    const auto bound = [&](const Range<C>& range) NG_LAMBDA {
      if (NG_LIKELY(all(magnitude(by.x) + magnitude(by.y) + magnitude(by.z) < V(range.limit))))
        return;
      AnyRepair repaired{saturated};
      const Mask<V> finite = probe == V(0);
      by = {saturate(by.x, finite, range, repaired), saturate(by.y, finite, range, repaired),
            saturate(by.z, finite, range, repaired)};
    };
    const auto back_through = [&](int matrix, Point<V> from) NG_LAMBDA {
      bound(range_of<C>(sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32));
      const V rows[] = {by.x, by.y, by.z};
      NG_UNROLL
      for (int row = 0; row < 3; ++row) {
        const Mask<V> mask = row < 2 ? valid : has_depth;
        add(matrix + 4 * row, rows[row] * from.x, mask);
        add(matrix + 4 * row + 1, rows[row] * from.y, mask);
        add(matrix + 4 * row + 2, rows[row] * from.z, mask);
        add(matrix + 4 * row + 3, rows[row], mask);
      }
      const V* m = slot + matrix;
      by = {where(has_depth, m[0] * by.x + m[4] * by.y + m[8] * by.z),
            where(has_depth, m[1] * by.x + m[5] * by.y + m[9] * by.z),
            where(has_depth, m[2] * by.x + m[6] * by.y + m[10] * by.z)};
    };
    if (matrix_comes_first()) back_through(kMatrix, local);
    if (form.has_pose) back_through(kPose, world);
    if (is_stored) bound(options.range);
    if (!NG_LIKELY(!any(saturated))) tally.add(kSaturatedGradient, saturated);
    return by;
  }

  // A tally under which a point counts once, however many of its numbers saturate.
  struct AnyRepair {
    Mask<V>& seen;
    NG_INLINE void add(Reason, Mask<V> mask) { seen = seen || mask; }
  };
};

}  // namespace numguard
