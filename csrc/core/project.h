// The rule for projecting one point: pose, division, lens, intrinsics.
#pragma once

#include "core/camera.h"

namespace numguard {

template <class V>
NG_INLINE Point<V> transform(const V* m, Point<V> p) {
  return {m[0] * p.x + m[1] * p.y + m[2] * p.z + m[3], m[4] * p.x + m[5] * p.y + m[6] * p.z + m[7],
          m[8] * p.x + m[9] * p.y + m[10] * p.z + m[11]};
}

template <class V, LensSet kSet>
struct Projection {
  using C = Scalar<V>;
  using Device = Camera<V>;
  static constexpr bool kBends = kSet != kNoLenses, kInverse = false;
  static constexpr LensSet kLenses = kSet;
  const ProjectForm& form;
  const ProjectOptions<C>& options;
  const Device& camera;
  Point<V> world, local, pixel, ray;
  Ray<V> bent;
  V divisor, gap;  // the gap must be more than `eps`
  Mask<V> valid, smooth, in_view, folded{};

  NG_INLINE bool matrix_comes_first() const {
    return !kBends && form.intrinsics == Intrinsics::kMatrix;
  }

  NG_INLINE Projection(const ProjectForm& form, const ProjectOptions<C>& options,
                       const Device& camera, Point<V> point)
      : form(form), options(options), camera(camera), world(point) {
    const V* slot = camera.slot;
    local = form.has_pose ? transform(slot + kPose, world) : world;
    const Point<V> seen = matrix_comes_first() ? transform(slot + kMatrix, local) : local;
    const bool is_wide = kSet == kAllLenses ? form.is_wide : kSet == kOnlyFisheye;
    divisor = is_wide ? largest_of(seen) : seen.z, gap = magnitude(seen.z);
    ray = {seen.x / divisor, seen.y / divisor, is_wide ? seen.z / divisor : V(1)};
    bent = {ray.x, ray.y}, in_view = seen.z > V(options.near), smooth = !Mask<V>{};
    valid = camera.usable;
    if constexpr (kBends) {
      if (is_wide && form.sees_behind) {
        gap = divisor;
        in_view = in_view && !(ray.z < V(options.least_cosine) * square_root(dot(ray, ray)));
      }
      with_lens<V, kSet>(form.lens, [&](auto tag) NG_LAMBDA {
        const typename decltype(tag)::Type lens(slot + kLens, ray);
        bent = lens.bent, folded = lens.folded(slot[kFoldLimit]), smooth = lens.smooth();
        valid = all_of(valid, !folded, lens.in_range());
      });
      valid = all_of(valid, is_finite(dot(ray, ray)));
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
    valid =
        all_of(valid, gap > V(options.eps), in_view, fits(pixel.x), fits(pixel.y), fits(pixel.z));
    smooth = smooth && valid;
  }

  NG_INLINE Mask<V> fits(V value) const { return magnitude(value) < V(options.range.limit); }

  NG_INLINE Mask<V> inputs_finite() const {
    return all_of(is_finite(world.x), is_finite(world.y), is_finite(world.z), camera.probe == V(0));
  }

  NG_INLINE Mask<V> mask() const { return all_of(valid, lies_in_image(form, options, pixel)); }

  template <class Tally>
  NG_INLINE Point<V> result(Tally& tally) const {
    if (NG_LIKELY(all(smooth))) return pixel;
    const Mask<V> finite = inputs_finite();
    blame(form.gradient_wanted ? !smooth : !valid, tally)
        .when(!finite, kNonfiniteInput)
        .when(valid || !camera.usable, kDomain)
        .when(gap <= V(options.eps), kZeroDenominator)
        .when(is_finite(pixel.z) && !in_view, kBehindCamera)
        .when(folded, kFoldBack)
        .otherwise(kOverflow);
    const V fill(options.fill);
    return {select(valid, pixel.x, fill), select(valid, pixel.y, fill),
            select(all_of(finite, fits(pixel.z)), pixel.z, fill)};
  }

  // From the gradient of the pixel to that of the point before the division.
  NG_INLINE Point<V> back_to_ray(Ray<V> g, const Pullback<V>& back) const {
    const V* slot = camera.slot;
    if (form.intrinsics != Intrinsics::kNone && !matrix_comes_first()) {
      back.add(kFocalX, g.x, bent.x, smooth), back.add(kCentreX, g.x, smooth);
      back.add(kFocalY, g.y, bent.y, smooth), back.add(kCentreY, g.y, smooth);
      Ray<V> by_bent = {g.x * slot[kFocalX], g.y * slot[kFocalY]};
      if (kBends && form.intrinsics == Intrinsics::kMatrix) {
        back.add(kMatrix + 1, g.x, bent.y, smooth), back.add(kMatrix + 4, g.y, bent.x, smooth);
        by_bent = {by_bent.x + g.y * slot[kMatrix + 4], by_bent.y + g.x * slot[kMatrix + 1]};
      }
      g = by_bent;
    }
    Point<V> by{g.x, g.y, -(g.x * ray.x + g.y * ray.y)};
    with_lens<V, kSet>(form.lens, [&](auto tag) NG_LAMBDA {
      by =
          typename decltype(tag)::Type(slot + kLens, ray).backward(g, [&](int i, V term) NG_LAMBDA {
            back.add(kLens + i, term, smooth);
          });
    });
    return {back.where(smooth, by.x / divisor), back.where(smooth, by.y / divisor),
            back.where(smooth, by.z / divisor)};
  }

  // Returns the point's gradient, and adds the camera's to `sums`. `g.z` is 0 without a depth.
  template <class Tally>
  NG_INLINE Point<V> backward(Point<V> g, V* sums, bool is_stored, Tally& tally) const {
    const V* slot = camera.slot;
    Pullback<V> back{form, sums, all(smooth)};
    const Mask<V> has_depth = back.all_pass ? smooth : all_of(inputs_finite(), fits(pixel.z));
    g = {back.where(smooth, g.x), back.where(smooth, g.y), back.where(has_depth, g.z)};
    back.note_incoming(g, has_depth);
    // A GPU takes long to divide the zeros of an invalid point.
    Point<V> by = any(smooth) ? back_to_ray({g.x, g.y}, back) : Point<V>{V(0), V(0), V(0)};
    by.z = g.z + by.z;

    const auto back_through = [&](int matrix, Point<V> from) NG_LAMBDA {
      back.bound(by);
      const V rows[] = {by.x, by.y, by.z};
      NG_UNROLL
      for (int row = 0; row < 3; ++row) {
        const Mask<V> mask = row < 2 ? smooth : has_depth;
        back.add(matrix + 4 * row, rows[row], from.x, mask);
        back.add(matrix + 4 * row + 1, rows[row], from.y, mask);
        back.add(matrix + 4 * row + 2, rows[row], from.z, mask);
        back.add(matrix + 4 * row + 3, rows[row], mask);
      }
      const V* m = slot + matrix;
      by = {back.where(has_depth, m[0] * by.x + m[4] * by.y + m[8] * by.z),
            back.where(has_depth, m[1] * by.x + m[5] * by.y + m[9] * by.z),
            back.where(has_depth, m[2] * by.x + m[6] * by.y + m[10] * by.z)};
    };
    if (matrix_comes_first()) back_through(kMatrix, local);
    if (form.has_pose) back_through(kPose, world);
    if (is_stored) back.bound(by, options.range);
    back.count(tally);
    return by;
  }
};

}  // namespace numguard
