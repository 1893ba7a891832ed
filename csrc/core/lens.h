// Every lens: what takes a ray to the image plane. One listed here serves both projection and
// unprojection, on every back end.
//
// A lens is made from its coefficients and a ray whose largest coordinate is about 1, or whose z is
// 1 if it is not `kWide`. It gives `bent`, `in_range()`, `folded(limit)` and `smooth()`.
//   backward(g, add)                 the ray's gradient; calls `add(i, gradient)` for coefficients
//   ray_to(k, limit, target, ray)    finds a ray that is bent onto `target`, and says if there is
//   one rising(k, polynomials)           as for a distortion, if it needs a `limit`
#pragma once

#include "core/distortion.h"

namespace numguard {

template <class V>
struct Point {
  V x, y, z;
};

template <class V, template <class> class Bend>
struct Perspective {
  static constexpr bool kWide = false;
  Bend<V> bend;
  Ray<V> ray, bent;

  NG_INLINE Perspective(const V* k, Point<V> p) : bend(k, {p.x, p.y}), ray{p.x, p.y} {
    bent = bend.bent;
  }
  NG_INLINE Mask<V> in_range() const { return bend.in_range(); }
  NG_INLINE Mask<V> folded(V limit) const { return bend.r2 > limit; }
  NG_INLINE Mask<V> smooth() const { return !Mask<V>{}; }

  template <class Add>
  NG_INLINE Point<V> backward(Ray<V> g, Add&& add) const {
    bend.pull(g, add), g = bend.jacobian().pull(g);
    return {g.x, g.y, -(g.x * ray.x + g.y * ray.y)};
  }

  NG_INLINE static Mask<V> ray_to(const V* k, V limit, Ray<V> target, Point<V>& ray) {
    Ray<V> flat;
    const Mask<V> found = undistort<Bend<V>>(k, limit, target, flat);
    return ray = {flat.x, flat.y, V(1)}, found;
  }
  NG_INLINE static void prepare(V* k) { Bend<V>::prepare(k); }
  NG_INLINE static void rising(const double* k, Polynomial* p) { Bend<V>::rising(k, p); }
};

// The radius is the angle from the axis, and is then distorted.
template <class V, template <class> class Bend>
struct Equidistant : Underived {
  static constexpr bool kWide = true;
  Point<V> p;
  AngleRatio<V> angle;
  Bend<V> bend;
  Ray<V> bent;

  NG_INLINE Equidistant(const V* k, Point<V> p)
      : p(p),
        angle(p.x * p.x + p.y * p.y, p.z),
        bend(k, {p.x * angle.ratio, p.y * angle.ratio}),
        bent(bend.bent) {}
  NG_INLINE Mask<V> in_range() const { return bend.in_range(); }
  NG_INLINE Mask<V> folded(V limit) const {
    return bend.r2 > limit || (angle.on_axis && p.z < V(0));
  }
  NG_INLINE Mask<V> smooth() const { return !Mask<V>{}; }

  template <class Add>
  NG_INLINE Point<V> backward(Ray<V> g, Add&& add) const {
    bend.pull(g, add), g = bend.jacobian().pull(g);
    const V along = g.x * p.x + g.y * p.y, pull = along * angle.twice_by_r2();
    return {g.x * angle.ratio + pull * p.x, g.y * angle.ratio + pull * p.y, along * angle.by_z()};
  }

  NG_INLINE static Mask<V> ray_to(const V* k, V limit, Ray<V> target, Point<V>& ray) {
    const V behind(Scalar<V>(M_PI * M_PI));
    Ray<V> flat;
    const Mask<V> found =
        undistort<Bend<V>>(k, select(limit < behind, limit, behind), target, flat);
    const Turn<V> turn(keep_if(found, flat.x * flat.x + flat.y * flat.y));
    return ray = {flat.x * turn.sinc, flat.y * turn.sinc, turn.cosine}, found;
  }
  NG_INLINE static void rising(const double* k, Polynomial* p) { Bend<V>::rising(k, p); }
};

// What the lenses with an inverse in closed form share.
template <class V>
struct ClosedForm : Underived {
  static constexpr bool kWide = true;
  Ray<V> bent;
  Mask<V> one_to_one;

  NG_INLINE Mask<V> in_range() const { return !Mask<V>{}; }
  NG_INLINE Mask<V> folded(V) const { return !one_to_one; }
  NG_INLINE Mask<V> smooth() const { return !Mask<V>{}; }
  NG_INLINE static void rising(const double*, Polynomial*) {}
};

// The radius is atan(t r) / omega, with t = 2 tan(omega / 2). At omega = 0 it is a pinhole.
template <class V>
struct FieldOfView : ClosedForm<V> {
  Point<V> p;
  V omega, gain, gain_slope, r2;  // the gain is t / omega
  AngleRatio<V> angle;

  NG_INLINE static void prepare(V* k) {
    const Turn<V> half(k[0] * k[0] * V(0.25));
    const V gain = k[kLensCoefficients] = half.sinc / half.cosine;
    k[kLensCoefficients + 1] =
        k[0] * (V(0.5) * half.sinc_slope() / half.cosine + V(0.25) * gain * gain);
  }

  NG_INLINE FieldOfView(const V* k, Point<V> p)
      : p(p),
        omega(k[0]),
        gain(k[kLensCoefficients]),
        gain_slope(k[kLensCoefficients + 1]),
        r2(p.x * p.x + p.y * p.y),
        angle(r2 * (gain * omega) * (gain * omega), p.z) {
    this->bent = {p.x * (gain * angle.ratio), p.y * (gain * angle.ratio)};
    this->one_to_one = !(angle.on_axis && p.z <= V(0));
  }

  template <class Add>
  NG_INLINE Point<V> backward(Ray<V> g, Add&& add) const {
    // With a small omega the slope multiplies no small square, so a series takes over.
    const V u = angle.r2 / (p.z * p.z);
    V series(0);
    NG_UNROLL
    for (int n = sizeof(Scalar<V>) == 4 ? 5 : 11; n > 0; --n)
      series = V(Scalar<V>(-2.0 * n / (2 * n + 1))) - u * series;
    const V twice =
        select(u < V(0x1p-5) && p.z > V(0), series / (p.z * p.z * p.z), angle.twice_by_r2());
    const V along = g.x * p.x + g.y * p.y, t = gain * omega, scale = gain * angle.ratio;
    const V by_t = along * gain * twice * t, pull = by_t * t;
    add(0, along * angle.ratio * gain_slope + by_t * r2 * (gain + omega * gain_slope));
    return {g.x * scale + pull * p.x, g.y * scale + pull * p.y, along * gain * angle.by_z()};
  }

  NG_INLINE static Mask<V> ray_to(const V* k, V, Ray<V> target, Point<V>& ray) {
    const Turn<V> turn((target.x * target.x + target.y * target.y) * k[0] * k[0]);
    const V scale = turn.sinc / k[kLensCoefficients];
    ray = {target.x * scale, target.y * scale, turn.cosine};
    return turn.square < V(Scalar<V>(M_PI * M_PI));
  }
};

// The pixel (x, y) sees the ray (x, y, 1 + k r^2).
template <class V>
struct Division : ClosedForm<V> {
  Point<V> p;
  V k, r2, root, scale;

  NG_INLINE Division(const V* coefficients, Point<V> p) : p(p), k(coefficients[0]) {
    r2 = p.x * p.x + p.y * p.y, root = square_root(p.z * p.z - V(4) * k * r2);
    // The two are equal, and each is the one that does not cancel on its side.
    const Mask<V> ahead = p.z >= V(0);
    scale = select(ahead, V(2), p.z - root) / select(ahead, p.z + root, V(2) * k * r2);
    this->bent = {p.x * scale, p.y * scale}, this->one_to_one = root > V(0) && scale > V(0);
  }

  template <class Add>
  NG_INLINE Point<V> backward(Ray<V> g, Add&& add) const {
    const V along = (g.x * p.x + g.y * p.y) * scale / root, pull = V(2) * k * scale * along;
    add(0, along * scale * r2);
    return {g.x * scale + pull * p.x, g.y * scale + pull * p.y, -along};
  }

  NG_INLINE static Mask<V> ray_to(const V* k, V, Ray<V> target, Point<V>& ray) {
    const V lift = k[0] * (target.x * target.x + target.y * target.y);
    return ray = {target.x, target.y, V(1) + lift}, lift < V(1);
  }
};

// The enhanced unified model, with alpha and beta.
template <class V>
struct Unified : ClosedForm<V> {
  Point<V> p;
  V alpha, beta, r2, distance, inverse;

  NG_INLINE Unified(const V* k, Point<V> p) : p(p), alpha(k[0]), beta(k[1]) {
    r2 = p.x * p.x + p.y * p.y, distance = square_root(beta * r2 + p.z * p.z);
    const V rest = V(1) - alpha, below = alpha * distance + rest * p.z;
    inverse = V(1) / below, this->bent = {p.x * inverse, p.y * inverse};
    this->one_to_one = below > V(0) && alpha * p.z + rest * distance > V(0);
  }

  template <class Add>
  NG_INLINE Point<V> backward(Ray<V> g, Add&& add) const {
    const V by_below = -(g.x * this->bent.x + g.y * this->bent.y) * inverse;
    const V pull = by_below * alpha / distance;
    add(0, by_below * (distance - p.z)), add(1, V(0.5) * pull * r2);
    return {g.x * inverse + pull * beta * p.x, g.y * inverse + pull * beta * p.y,
            pull * p.z + by_below * (V(1) - alpha)};
  }

  NG_INLINE static Mask<V> ray_to(const V* k, V, Ray<V> target, Point<V>& ray) {
    const V alpha = k[0], s = k[1] * (target.x * target.x + target.y * target.y);
    const V room = V(1) - (alpha + alpha - V(1)) * s;
    ray = {target.x, target.y,
           (V(1) - alpha * alpha * s) / (alpha * square_root(room) + (V(1) - alpha))};
    return room > V(0);
  }
};

// Longitude and latitude. At a pole the longitude is 0, and there is no derivative.
template <class V>
struct Equirectangular : ClosedForm<V> {
  using C = Scalar<V>;
  Point<V> p;
  V h2, h;

  NG_INLINE Equirectangular(const V*, Point<V> p) : p(p), h2(p.x * p.x + p.z * p.z) {
    h = square_root(h2), this->one_to_one = !Mask<V>{};
    this->bent = {keep_if(smooth(), arc_tangent(p.x, p.z)), arc_tangent(p.y, h)};
  }
  NG_INLINE Mask<V> smooth() const { return h2 > V(0); }

  template <class Add>
  NG_INLINE Point<V> backward(Ray<V> g, Add&&) const {
    const V around = g.x / h2, up = g.y / (h2 + p.y * p.y), inward = up * p.y / h;
    return {around * p.z - inward * p.x, up * h, -around * p.x - inward * p.z};
  }

  NG_INLINE static Mask<V> ray_to(const V*, V, Ray<V> target, Point<V>& ray) {
    const Turn<V> longitude(target.x * target.x), latitude(target.y * target.y);
    // The edge of an image may round to just past the pole or the seam.
    const C margin = sizeof(C) == 4 ? 0x1p-21 : 0x1p-50;
    const V h = select(latitude.cosine > V(margin / 16), latitude.cosine, V(margin / 16));
    ray = {h * longitude.sinc * target.x, latitude.sinc * target.y, h * longitude.cosine};
    return magnitude(target.x) <= V(C(M_PI * (1 + margin))) &&
           magnitude(target.y) <= V(C(M_PI_2 * (1 + margin)));
  }
};

// A name that `model=` takes, and the numbers of coefficients that its lens takes, as a bit for
// each. One that is left out is 0.
struct LensModel {
  const char* name;
  unsigned widths;
  bool is_wide;
};

constexpr int kNoLens = -1, kPinholeLens = 0, kFisheyeLens = 1;
// In the order of `with_lens`, and as `LENSES` in numguard/reference/lenses.py.
constexpr LensModel kLensModels[] = {
    {"pinhole", 1 << 4 | 1 << 5 | 1 << 8, false},
    {"fisheye", 1 << 0 | 1 << 4, true},
    {"pinhole", 1 << 12 | 1 << 14, false},
    {"thin_prism_fisheye", 1 << 8, true},
    {"fisheye624", 1 << 12, true},
    {"fov", 1 << 1, true},
    {"division", 1 << 1, true},
    {"eucm", 1 << 2, true},
    {"equirectangular", 1 << 0, true},
};

// Which lenses some code is compiled for. Each more costs registers and build time.
enum LensSet { kNoLenses, kOnlyPinhole, kOnlyFisheye, kAllLenses };

template <class T>
struct Tag {
  using Type = T;
};

// Calls `body(Tag<Lens>)`.
template <class V, LensSet kSet, class Body>
NG_INLINE void with_lens(int lens, Body&& body) {
  if constexpr (kSet == kOnlyPinhole) return body(Tag<Perspective<V, PlainRational>>{});
  if constexpr (kSet == kOnlyFisheye) return body(Tag<Equidistant<V, FourRadial>>{});
  if constexpr (kSet == kAllLenses) {
    if (lens == kPinholeLens) return with_lens<V, kOnlyPinhole>(lens, body);
    if (lens == kFisheyeLens) return with_lens<V, kOnlyFisheye>(lens, body);
    if (lens == 2) return body(Tag<Perspective<V, Tilted>>{});
    if (lens == 3) return body(Tag<Equidistant<V, ThinPrism>>{});
    if (lens == 4) return body(Tag<Equidistant<V, SixTwoFour>>{});
    if (lens == 5) return body(Tag<FieldOfView<V>>{});
    if (lens == 6) return body(Tag<Division<V>>{});
    if (lens == 7) return body(Tag<Unified<V>>{});
    body(Tag<Equirectangular<V>>{});
  }
}

// The squared radius (for a fisheye, the squared angle) at which the distorted one stops rising.
template <class Search = Bisection>
NG_INLINE double fold_limit(int lens, const double* k, int ignored_bits = 0,
                            const Search& search = {}) {
  Polynomial rising[2] = {};
  with_lens<double, kAllLenses>(
      lens, [&](auto tag) NG_LAMBDA { decltype(tag)::Type::rising(k, rising); });
  double limit = kInfinity;
  NG_NO_UNROLL
  for (const Polynomial& each : rising)
    limit = smaller(limit, first_sign_change(each, ignored_bits, search));
  return limit;
}

struct FoldJob {
  int lens;
  DType dtype, stored;  // of the limits, and of the coefficients
  const char* coefficients;
  char* limits;
  int width;
  int64_t cameras, camera_stride, step;

  template <class Search = Bisection>
  NG_INLINE void solve(int64_t camera, const Search& search = {}) const {
    double k[kLensCoefficients];
    with_float_type(stored, [&](auto number) NG_LAMBDA {
      const char* address = coefficients + camera * camera_stride;
      NG_UNROLL
      for (int i = 0; i < kLensCoefficients; ++i, address += step)
        k[i] = widen(i < width ? at<decltype(number)>(address) : number);
    });
    const double limit =
        fold_limit(lens, k, dtype == DType::kFloat64 ? 0 : kBitsBeyondFloat, search);
    if (search.rank == 0) store_number(limits + camera * float_size(dtype), dtype, limit);
  }
};

}  // namespace numguard
