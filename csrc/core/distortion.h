// Polynomial distortions of the image plane, and the search that undoes one.
//
// A distortion has `kCoefficients`, and is made from the coefficients and a point. It gives `bent`,
// `r2`, `in_range()`, `jacobian()` and `pull(g, add)`, which calls `add(i, gradient)` for each
// coefficient. `rising(k, p)` gives polynomials in r2 that stay positive until it folds back.
#pragma once

#include "core/roots.h"
#include "core/trigonometry.h"

namespace numguard {

// After a lens's own coefficients come numbers that `prepare` derives from them.
constexpr int kLensCoefficients = 14, kDerivedNumbers = 4;

template <class V>
struct Ray {
  V x, y;
};

// `xy` is the derivative of x by y.
template <class V>
struct Jacobian {
  V xx, xy, yx, yy;

  NG_INLINE V determinant() const { return xx * yy - xy * yx; }
  NG_INLINE Ray<V> pull(Ray<V> g) const { return {g.x * xx + g.y * yx, g.x * xy + g.y * yy}; }
  NG_INLINE Jacobian operator+(const Jacobian& b) const {
    return {xx + b.xx, xy + b.xy, yx + b.yx, yy + b.yy};
  }
  NG_INLINE Jacobian operator*(const Jacobian& b) const {
    return {xx * b.xx + xy * b.yx, xx * b.xy + xy * b.yy, yx * b.xx + yy * b.yx,
            yx * b.xy + yy * b.yy};
  }
};

// Of a point that is scaled by a function of r2, given that function and its derivative.
template <class V>
NG_INLINE Jacobian<V> radial_jacobian(Ray<V> p, V scale, V slope) {
  const V x2 = (slope + slope) * p.x, y2 = (slope + slope) * p.y;
  return {scale + x2 * p.x, x2 * p.y, x2 * p.y, scale + y2 * p.y};
}

// 1 + k[a] s + k[b] s^2 + ..., for the places a, b, ...
template <int... kPlace>
struct Series {
  static constexpr int kDegree = sizeof...(kPlace);

  NG_INLINE static constexpr int place(int power) {
    int found = 0, n = 0;
    ((found = ++n == power ? kPlace : found), ...);
    return found;
  }

  template <class V>
  NG_INLINE static V at(const V* k, V s) {
    V sum = k[place(kDegree)];
    NG_UNROLL
    for (int n = kDegree - 1; n > 0; --n) sum = k[place(n)] + s * sum;
    return V(1) + s * sum;
  }

  template <class V>
  NG_INLINE static V slope(const V* k, V s) {
    V sum = V(kDegree) * k[place(kDegree)];
    NG_UNROLL
    for (int n = kDegree - 1; n > 0; --n) sum = V(n) * k[place(n)] + s * sum;
    return sum;
  }

  template <class V, class Add>
  NG_INLINE static void pull(V g, V s, Add&& add) {
    (add(kPlace, g = g * s), ...);
  }

  NG_INLINE static double coefficient(const double* k, int power) {
    return power ? k[place(power)] : 1;
  }

  // Where r times the series at r^2 stops rising.
  NG_INLINE static void rising(const double* k, Polynomial* p) {
    NG_UNROLL
    for (int n = 0; n <= kDegree; ++n) p[0][n] = (2 * n + 1) * coefficient(k, n);
  }
};

// The tangential and thin-prism terms, given where their coefficients are. `kAlongX` multiplies
// r2 + 2 x^2. Each axis has `kPrismTerms` coefficients, from `kPrism` on.
template <int kAlongX, int kAlongY, int kPrism, int kPrismTerms>
struct Decentring {
  template <class V>
  NG_INLINE static V prism(const V* k, int axis, V r2, int weight) {
    const V* s = k + kPrism + axis * kPrismTerms;
    return kPrismTerms == 1 ? s[0] : s[0] + V(weight) * r2 * s[1];
  }

  template <class V>
  NG_INLINE static Ray<V> added(const V* k, Ray<V> p, V r2, Ray<V> to) {
    const V xy2 = V(2) * p.x * p.y;
    to = {to.x + k[kAlongY] * xy2 + k[kAlongX] * (r2 + V(2) * p.x * p.x),
          to.y + k[kAlongY] * (r2 + V(2) * p.y * p.y) + k[kAlongX] * xy2};
    if constexpr (kPrismTerms > 0)
      to = {to.x + r2 * prism(k, 0, r2, 1), to.y + r2 * prism(k, 1, r2, 1)};
    return to;
  }

  template <class V>
  NG_INLINE static Jacobian<V> jacobian(const V* k, Ray<V> p, V r2) {
    const V x2 = p.x + p.x, y2 = p.y + p.y, a = k[kAlongX] * x2, b = k[kAlongY] * y2;
    const V mixed = k[kAlongY] * x2 + k[kAlongX] * y2;
    const Jacobian<V> tangential = {V(3) * a + b, mixed, mixed, V(3) * b + a};
    if constexpr (kPrismTerms == 0) return tangential;
    const V sx = prism(k, 0, r2, 2), sy = prism(k, 1, r2, 2);
    return tangential + Jacobian<V>{sx * x2, sx * y2, sy * x2, sy * y2};
  }

  template <class V, class Add>
  NG_INLINE static void pull(Ray<V> p, V r2, Ray<V> g, Add&& add) {
    const V along = V(2) * (g.x * p.x + g.y * p.y);
    add(kAlongX, g.x * r2 + along * p.x), add(kAlongY, g.y * r2 + along * p.y);
    NG_UNROLL
    for (int n = 0; n < kPrismTerms; ++n) {
      g = {g.x * r2, g.y * r2};
      add(kPrism + n, g.x), add(kPrism + kPrismTerms + n, g.y);
    }
  }
};

struct Underived {
  template <class V>
  NG_INLINE static void prepare(V*) {}
};

// OpenCV's k1 k2 p1 p2 k3 k4 k5 k6, and with a prism s1 s2 s3 s4.
template <class V, int kPrismTerms>
struct Rational : Underived {
  using Above = Series<0, 1, 4>;
  using Below = Series<5, 6, 7>;
  using Rest = Decentring<3, 2, 8, kPrismTerms>;
  static constexpr int kCoefficients = 8 + 2 * kPrismTerms;
  const V* k;
  Ray<V> p, bent;
  V r2, below, radial;

  NG_INLINE Rational(const V* k, Ray<V> p) : k(k), p(p), r2(p.x * p.x + p.y * p.y) {
    below = Below::at(k, r2), radial = Above::at(k, r2) / below;
    bent = Rest::added(k, p, r2, {p.x * radial, p.y * radial});
  }

  NG_INLINE Mask<V> in_range() const { return is_finite(below); }

  NG_INLINE Jacobian<V> jacobian() const {
    const V slope = (Above::slope(k, r2) - radial * Below::slope(k, r2)) / below;
    return radial_jacobian(p, radial, slope) + Rest::jacobian(k, p, r2);
  }

  template <class Add>
  NG_INLINE void pull(Ray<V> g, Add&& add) const {
    const V by_above = (g.x * p.x + g.y * p.y) / below;
    Above::pull(by_above, r2, add), Below::pull(-by_above * radial, r2, add);
    Rest::pull(p, r2, g, add);
  }

  NG_INLINE static void rising(const double* k, Polynomial* p) {
    NG_UNROLL
    for (int n = 0; n < 16; ++n) {
      const int i = n / 4, j = n % 4;
      p[1][j] = Below::coefficient(k, j);
      p[0][i + j] += (1 + 2 * i - 2 * j) * Above::coefficient(k, i) * p[1][j];
    }
  }
};

template <class V>
using PlainRational = Rational<V, 0>;

// All 14 of OpenCV's: the last two tilt the sensor about x and about y.
template <class V>
struct Tilted {
  static constexpr int kCoefficients = 14;
  Rational<V, 2> flat;
  V cos_x, sin_x, cos_y, sin_y, r2, inverse_depth;
  Ray<V> bent;

  NG_INLINE static void prepare(V* k) {
    NG_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Turn<V> tilt(k[12 + i] * k[12 + i]);
      k[kLensCoefficients + 2 * i] = tilt.cosine;
      k[kLensCoefficients + 2 * i + 1] = tilt.sinc * k[12 + i];
    }
  }

  NG_INLINE Tilted(const V* k, Ray<V> p) : flat(k, p), r2(flat.r2) {
    const V* const derived = k + kLensCoefficients;
    cos_x = derived[0], sin_x = derived[1], cos_y = derived[2], sin_y = derived[3];
    const Ray<V> b = flat.bent;
    inverse_depth = V(1) / (sin_y * b.x + cos_y * (cos_x - sin_x * b.y));
    bent = {cos_x * b.x * inverse_depth, (cos_y * b.y - sin_x * sin_y * b.x) * inverse_depth};
  }

  NG_INLINE Mask<V> in_range() const { return flat.in_range() && inverse_depth > V(0); }

  NG_INLINE Jacobian<V> tilt() const {
    const V by_y = cos_y * sin_x, s = inverse_depth;
    return {(cos_x - bent.x * sin_y) * s, bent.x * by_y * s, -(sin_x + bent.y) * sin_y * s,
            (cos_y + bent.y * by_y) * s};
  }
  NG_INLINE Jacobian<V> jacobian() const { return tilt() * flat.jacobian(); }

  template <class Add>
  NG_INLINE void pull(Ray<V> g, Add&& add) const {
    flat.pull(tilt().pull(g), add);
    const Ray<V> b = flat.bent;
    const V along = g.x * bent.x + g.y * bent.y;
    add(12, (along * cos_y * (sin_x + cos_x * b.y) - (g.x * sin_x + g.y * cos_x * sin_y) * b.x) *
                inverse_depth);
    add(13, (along * (sin_y * (cos_x - sin_x * b.y) - cos_y * b.x) -
             g.y * (sin_y * b.y + sin_x * cos_y * b.x)) *
                inverse_depth);
  }

  NG_INLINE static void rising(const double* k, Polynomial* p) { Rational<V, 2>::rising(k, p); }
};

template <class V, class Scale>
struct Radial : Underived {
  static constexpr int kCoefficients = Scale::kDegree;
  const V* k;
  Ray<V> p, bent;
  V r2, scale;

  NG_INLINE Radial(const V* k, Ray<V> p) : k(k), p(p), r2(p.x * p.x + p.y * p.y) {
    scale = Scale::at(k, r2), bent = {p.x * scale, p.y * scale};
  }

  NG_INLINE Mask<V> in_range() const { return is_finite(scale); }
  NG_INLINE Jacobian<V> jacobian() const { return radial_jacobian(p, scale, Scale::slope(k, r2)); }

  template <class Add>
  NG_INLINE void pull(Ray<V> g, Add&& add) const {
    Scale::pull(g.x * p.x + g.y * p.y, r2, add);
  }

  NG_INLINE static void rising(const double* k, Polynomial* p) { Scale::rising(k, p); }
};

// k1 to k4.
template <class V>
using FourRadial = Radial<V, Series<0, 1, 2, 3>>;

// COLMAP's k1 k2 p1 p2 k3 k4 sx1 sy1.
template <class V>
struct ThinPrism : Radial<V, Series<0, 1, 4, 5>> {
  using Base = Radial<V, Series<0, 1, 4, 5>>;
  using Rest = Decentring<3, 2, 6, 1>;
  static constexpr int kCoefficients = 8;

  NG_INLINE ThinPrism(const V* k, Ray<V> p) : Base(k, p) {
    this->bent = Rest::added(k, p, this->r2, this->bent);
  }

  NG_INLINE Jacobian<V> jacobian() const {
    return Base::jacobian() + Rest::jacobian(this->k, this->p, this->r2);
  }

  template <class Add>
  NG_INLINE void pull(Ray<V> g, Add&& add) const {
    Base::pull(g, add), Rest::pull(this->p, this->r2, g, add);
  }
};

// k0 to k5, p0 p1, and s0 to s3. The last six act on the point that the first six have scaled.
template <class V>
struct SixTwoFour : Radial<V, Series<0, 1, 2, 3, 4, 5>> {
  using Base = Radial<V, Series<0, 1, 2, 3, 4, 5>>;
  using Rest = Decentring<6, 7, 8, 2>;
  static constexpr int kCoefficients = 12;
  Ray<V> scaled;
  V scaled2;

  NG_INLINE SixTwoFour(const V* k, Ray<V> p) : Base(k, p), scaled(this->bent) {
    scaled2 = scaled.x * scaled.x + scaled.y * scaled.y;
    this->bent = Rest::added(k, scaled, scaled2, scaled);
  }

  NG_INLINE Jacobian<V> second() const {
    return Jacobian<V>{V(1), V(0), V(0), V(1)} + Rest::jacobian(this->k, scaled, scaled2);
  }
  NG_INLINE Jacobian<V> jacobian() const { return second() * Base::jacobian(); }

  template <class Add>
  NG_INLINE void pull(Ray<V> g, Add&& add) const {
    Base::pull(second().pull(g), add), Rest::pull(scaled, scaled2, g, add);
  }
};

// As `MOST_STEPS` in numguard/reference/undistort.py.
constexpr int kMostSearchSteps = 48;

// The point, with r2 up to `limit`, that is bent onto `target`: Newton's method from the centre,
// where a step that leaves the limit or misses by more is halved. So it cannot cross a fold.
template <class Distortion, class V>
NG_INLINE Mask<V> undistort(const V* k, V limit, Ray<V> target, Ray<V>& point) {
  using C = Scalar<V>;
  // The square of a relative step, after which one more is exact to rounding.
  const V tolerance(C(sizeof(C) == 4 ? 0x1p-28 : 0x1p-60));
  Ray<V> step = target;
  V least = target.x * target.x + target.y * target.y;
  Mask<V> found{}, open = is_finite(least);
  point = {V(0), V(0)};
  NG_NO_UNROLL
  for (int i = 0; i < kMostSearchSteps && any(open); ++i) {
    const Ray<V> trial = {point.x + step.x, point.y + step.y};
    const Distortion at(k, trial);
    const Jacobian<V> j = at.jacobian();
    const Ray<V> miss = {target.x - at.bent.x, target.y - at.bent.y};
    const V error = miss.x * miss.x + miss.y * miss.y, inverse = V(1) / j.determinant();
    const Ray<V> newton = {(j.yy * miss.x - j.xy * miss.y) * inverse,
                           (j.xx * miss.y - j.yx * miss.x) * inverse};
    const Mask<V> sound = open && at.r2 <= limit && inverse > V(0) && at.in_range();
    const Mask<V> arrived = sound && newton.x * newton.x + newton.y * newton.y <= tolerance * at.r2;
    const Mask<V> better = arrived || (sound && error < least);
    point = {select(better, trial.x, point.x), select(better, trial.y, point.y)};
    const V kept = select(open, V(0.5), V(1));
    step = {select(better, newton.x, kept * step.x), select(better, newton.y, kept * step.y)};
    least = select(better, error, least), found = found || arrived, open = open && !arrived;
  }
  point = {point.x + step.x, point.y + step.y};
  return found;
}

}  // namespace numguard
