// The rule for unprojecting one pixel: each step of core/project.h undone, from last to first.
#pragma once

#include "core/camera.h"
#include "core/cofactors.h"

namespace numguard {

// The inverse of the left 3 x 3 of a 3 x 4 matrix.
template <class V>
struct Inverse {
  Point<V> column[3];

  // Returns where there is one.
  NG_INLINE Mask<V> find(const V* m) {
    V c[9];
    cofactors<4>(m, c);
    const V determinant = dot(Point<V>{m[0], m[1], m[2]}, Point<V>{c[0], c[1], c[2]});
    V probe = determinant * V(0);
    NG_UNROLL
    for (int i = 0; i < 3; ++i) {
      Point<V>& p = column[i];
      p = {c[3 * i] / determinant, c[3 * i + 1] / determinant, c[3 * i + 2] / determinant};
      probe = probe + (p.x + p.y + p.z) * V(0);
    }
    return probe == V(0);
  }

  NG_INLINE Point<V> times(Point<V> p) const {
    return {column[0].x * p.x + column[1].x * p.y + column[2].x * p.z,
            column[0].y * p.x + column[1].y * p.y + column[2].y * p.z,
            column[0].z * p.x + column[1].z * p.y + column[2].z * p.z};
  }
  NG_INLINE Point<V> pull(Point<V> g) const {
    return {dot(column[0], g), dot(column[1], g), dot(column[2], g)};
  }
};

template <class V>
struct InverseCamera : Camera<V> {
  Inverse<V> of_pose, of_matrix;
  Mask<V> invertible;

  template <LensSet kSet>
  NG_INLINE void inspect(const ProjectForm& form) {
    Camera<V>::template inspect<kSet>(form), invert(form);
  }

  NG_INLINE void invert(const ProjectForm& form) {
    const V* const slot = this->slot;
    invertible = form.has_pose ? of_pose.find(slot + kPose) : !Mask<V>{};
    if (form.intrinsics == Intrinsics::kMatrix)
      invertible = invertible && of_matrix.find(slot + kMatrix);
    if (form.intrinsics == Intrinsics::kFocal)
      invertible = invertible && !(slot[kFocalX] == V(0)) && !(slot[kFocalY] == V(0));
  }
};

// The input is (u, v, depth). Without a depth the result is a unit ray, which no translation moves.
template <class V, LensSet kSet>
struct Unprojection {
  using C = Scalar<V>;
  using Device = InverseCamera<V>;
  static constexpr bool kBends = kSet != kNoLenses, kInverse = true;
  static constexpr LensSet kLenses = kSet;
  const ProjectForm& form;
  const ProjectOptions<C>& options;
  const Device& camera;
  Point<V> pixel, ray, local, world, point;
  Ray<V> bent;
  V reach, inverse_length;  // `reach` takes the ray to its depth
  Mask<V> valid, found, in_view;

  NG_INLINE bool matrix_comes_first() const {
    return !kBends && form.intrinsics == Intrinsics::kMatrix;
  }

  NG_INLINE Point<V> undo(const Inverse<V>& inverse, int matrix, Point<V> p) const {
    const V* const m = camera.slot + matrix;
    return inverse.times(form.has_depth ? Point<V>{p.x - m[3], p.y - m[7], p.z - m[11]} : p);
  }

  NG_INLINE Unprojection(const ProjectForm& form, const ProjectOptions<C>& options,
                         const Device& camera, Point<V> given)
      : form(form), options(options), camera(camera), pixel(given) {
    const V* slot = camera.slot;
    bent = {pixel.x, pixel.y};
    if (form.intrinsics != Intrinsics::kNone && !matrix_comes_first()) {
      const Ray<V> off = {pixel.x - slot[kCentreX], pixel.y - slot[kCentreY]};
      const Point<V>* const m = camera.of_matrix.column;
      if (kBends && form.intrinsics == Intrinsics::kMatrix) {
        bent = {m[0].x * off.x + m[1].x * off.y, m[0].y * off.x + m[1].y * off.y};
      } else {
        bent = {off.x / slot[kFocalX], off.y / slot[kFocalY]};
      }
    }
    ray = {bent.x, bent.y, V(1)}, found = !Mask<V>{}, in_view = found;
    reach = form.has_depth ? pixel.z : V(1);
    if (form.has_depth) in_view = pixel.z > V(options.near);
    if constexpr (kBends) {
      with_lens<V, kSet>(form.lens, [&](auto tag) NG_LAMBDA {
        found = decltype(tag)::Type::ray_to(slot + kLens, slot[kFoldLimit], bent, ray);
      });
      if (form.is_wide) {
        const V size = largest_of(ray);
        ray = {ray.x / size, ray.y / size, ray.z / size};
        if (form.has_depth) reach = reach / ray.z;
        const V least = V(options.least_cosine) * square_root(dot(ray, ray));
        in_view = in_view && !(reach < V(0)) && !(form.sees_behind ? ray.z < least : ray.z <= V(0));
      }
    }
    local = {ray.x * reach, ray.y * reach, form.has_depth ? pixel.z : ray.z};
    if (matrix_comes_first()) local = undo(camera.of_matrix, kMatrix, local);
    point = world = form.has_pose ? undo(camera.of_pose, kPose, local) : local;
    valid = camera.usable && camera.invertible && found && in_view;
    if (!form.has_depth) {
      inverse_length = V(1) / square_root(dot(world, world));
      point = {world.x * inverse_length, world.y * inverse_length, world.z * inverse_length};
      valid = valid && inverse_length > V(0);
    }
    valid = valid && fits(point.x) && fits(point.y) && fits(point.z);
  }

  NG_INLINE Mask<V> fits(V value) const { return magnitude(value) < V(options.range.limit); }
  NG_INLINE Mask<V> mask() const { return valid && lies_in_image(form, options, pixel); }

  template <class Tally>
  NG_INLINE Point<V> result(Tally& tally) const {
    if (NG_LIKELY(all(valid))) return point;
    const Mask<V> finite =
        is_finite(pixel.x) && is_finite(pixel.y) && is_finite(pixel.z) && camera.probe == V(0);
    blame(!valid, tally)
        .when(!finite, kNonfiniteInput)
        .when(!camera.usable, kDomain)
        .when(!camera.invertible, kZeroDenominator)
        .when(!found, kFoldBack)
        .when(!in_view, kBehindCamera)
        .otherwise(kOverflow);
    const V fill(options.fill);
    return {select(valid, point.x, fill), select(valid, point.y, fill),
            select(valid, point.z, fill)};
  }

  // The gradient of what the lens bends the ray onto, given the ray's, which lies across the ray.
  // Differentiating lens(ray, k) = bent gives that of the exact inverse, whatever found the ray.
  template <class Lens, class Add>
  NG_INLINE Ray<V> through_lens(Point<V> g, Add&& add) const {
    const Lens lens(camera.slot + kLens, ray);
    const auto ignore = [](int, V) NG_LAMBDA {};
    const Point<V> first = lens.backward({V(1), V(0)}, ignore);
    const Point<V> second = lens.backward({V(0), V(1)}, ignore);
    const Point<V> for_x = cross(second, ray), for_y = cross(ray, first);
    const V inverse = V(1) / dot(first, for_x);
    const Ray<V> by = {dot(g, for_x) * inverse, dot(g, for_y) * inverse};
    if (form.camera_gradients) lens.backward({-by.x, -by.y}, add);
    return by;
  }

  // Returns the gradients of u, v and the depth, and adds the camera's to `sums`.
  template <class Tally>
  NG_INLINE Point<V> backward(Point<V> by, V* sums, bool is_stored, Tally& tally) const {
    const V* slot = camera.slot;
    Pullback<V> back{form, sums, all(valid)};
    const auto add = [&](int index, V term) NG_LAMBDA { back.add(index, term, valid); };
    const auto kept = [&](Point<V> p) NG_LAMBDA {
      return Point<V>{back.where(valid, p.x), back.where(valid, p.y), back.where(valid, p.z)};
    };
    back.note_incoming(by, valid);
    if (!form.has_depth) {
      const V along = dot(by, point);
      by = {(by.x - point.x * along) * inverse_length, (by.y - point.y * along) * inverse_length,
            (by.z - point.z * along) * inverse_length};
    }
    const auto back_through = [&](const Inverse<V>& inverse, int matrix, Point<V> to) NG_LAMBDA {
      by = kept(inverse.pull(by)), back.bound(by);
      const V rows[] = {-by.x, -by.y, -by.z};
      NG_UNROLL
      for (int row = 0; row < 3; ++row) {
        add(matrix + 4 * row, rows[row] * to.x), add(matrix + 4 * row + 1, rows[row] * to.y);
        add(matrix + 4 * row + 2, rows[row] * to.z);
        if (form.has_depth) add(matrix + 4 * row + 3, rows[row]);
      }
    };
    if (form.has_pose) back_through(camera.of_pose, kPose, world);
    if (matrix_comes_first()) back_through(camera.of_matrix, kMatrix, local);

    V by_depth = dot(by, ray);
    Ray<V> g = {by.x * reach, by.y * reach};
    if constexpr (kBends) {
      by_depth = by_depth / ray.z;
      const Point<V> by_ray = {g.x, g.y,
                               form.has_depth ? -(g.x * ray.x + g.y * ray.y) / ray.z : by.z};
      with_lens<V, kSet>(form.lens, [&](auto tag) NG_LAMBDA {
        g = through_lens<typename decltype(tag)::Type>(
            by_ray, [&](int i, V term) NG_LAMBDA { add(kLens + i, term); });
      });
    }
    if (form.intrinsics != Intrinsics::kNone && !matrix_comes_first()) {
      const Point<V>* const m = camera.of_matrix.column;
      if (kBends && form.intrinsics == Intrinsics::kMatrix) {
        g = {m[0].x * g.x + m[0].y * g.y, m[1].x * g.x + m[1].y * g.y};
        add(kMatrix + 1, -g.x * bent.y), add(kMatrix + 4, -g.y * bent.x);
      } else {
        g = {g.x / slot[kFocalX], g.y / slot[kFocalY]};
      }
      add(kFocalX, -g.x * bent.x), add(kCentreX, -g.x);
      add(kFocalY, -g.y * bent.y), add(kCentreY, -g.y);
    }
    by = kept({g.x, g.y, form.has_depth ? by_depth : V(0)});
    if (is_stored) back.bound(by, options.range);
    back.count(tally);
    return by;
  }
};

}  // namespace numguard
