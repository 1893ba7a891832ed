// OpenCV's two lens models, and the radius at which each folds back.
#pragma once

#include "core/lanes.h"

namespace numguard {

enum class Lens : uint8_t { kNone, kPinhole, kFisheye };

constexpr int kLensCoefficients = 8;

template <class V>
struct Ray {
  V x, y;
};

// The coefficients are k1 k2 p1 p2 k3 k4 k5 k6.
template <class V>
struct PinholeLens {
  const V* k;
  Ray<V> ray;
  V r2, below, radial;

  NG_INLINE PinholeLens(const V* coefficients, Ray<V> in) : k(coefficients), ray(in) {
    r2 = ray.x * ray.x + ray.y * ray.y;
    below = V(1) + r2 * (k[5] + r2 * (k[6] + r2 * k[7]));
    radial = (V(1) + r2 * (k[0] + r2 * (k[1] + r2 * k[4]))) / below;
  }

  NG_INLINE V squared_radius() const { return r2; }
  NG_INLINE Mask<V> in_range() const { return is_finite(below); }

  NG_INLINE Ray<V> distorted() const {
    const V xy2 = V(2) * ray.x * ray.y;
    return {ray.x * radial + k[2] * xy2 + k[3] * (r2 + V(2) * ray.x * ray.x),
            ray.y * radial + k[2] * (r2 + V(2) * ray.y * ray.y) + k[3] * xy2};
  }

  // Returns the ray's gradient, and calls `add(i, gradient)` for each coefficient.
  template <class Add>
  NG_INLINE Ray<V> backward(Ray<V> g, Add&& add) const {
    const V x = ray.x, y = ray.y, xy2 = V(2) * x * y;
    const V by_above = (g.x * x + g.y * y) / below, by_below = -by_above * radial;
    add(0, by_above * r2), add(1, by_above * r2 * r2), add(4, by_above * r2 * r2 * r2);
    add(5, by_below * r2), add(6, by_below * r2 * r2), add(7, by_below * r2 * r2 * r2);
    add(2, g.x * xy2 + g.y * (r2 + V(2) * y * y));
    add(3, g.x * (r2 + V(2) * x * x) + g.y * xy2);
    const V by_r2 = by_above * (k[0] + r2 * (V(2) * k[1] + V(3) * r2 * k[4])) +
                    by_below * (k[5] + r2 * (V(2) * k[6] + V(3) * r2 * k[7])) + g.x * k[3] +
                    g.y * k[2];
    const V by_xy = g.x * k[2] + g.y * k[3];
    return {g.x * radial + V(2) * (x * (by_r2 + V(2) * g.x * k[3]) + y * by_xy),
            g.y * radial + V(2) * (y * (by_r2 + V(2) * g.y * k[2]) + x * by_xy)};
  }
};

// The coefficients are k1 to k4, of a polynomial in the angle from the axis.
template <class V>
struct FisheyeLens {
  const V* k;
  Ray<V> ray;
  V r2, shrink, angle2, polynomial;  // shrink is atan(r) / r
  Mask<V> off_axis;

  NG_INLINE FisheyeLens(const V* coefficients, Ray<V> in) : k(coefficients), ray(in) {
    r2 = ray.x * ray.x + ray.y * ray.y;
    off_axis = r2 > V(0x1p-60);
    const V r = square_root(r2), angle = arc_tangent(r, V(1));
    shrink = select(off_axis, angle / r, V(1));
    angle2 = angle * angle;
    polynomial = V(1) + angle2 * (k[0] + angle2 * (k[1] + angle2 * (k[2] + angle2 * k[3])));
  }

  NG_INLINE V squared_radius() const { return angle2; }
  NG_INLINE Mask<V> in_range() const { return is_finite(r2); }

  NG_INLINE Ray<V> distorted() const {
    return {ray.x * (shrink * polynomial), ray.y * (shrink * polynomial)};
  }

  template <class Add>
  NG_INLINE Ray<V> backward(Ray<V> g, Add&& add) const {
    const V by_scale = g.x * ray.x + g.y * ray.y;
    V term = by_scale * shrink;
    NG_UNROLL
    for (int i = 0; i < 4; ++i) add(i, term = term * angle2);
    const V slope = k[0] + angle2 * (V(2) * k[1] + angle2 * (V(3) * k[2] + V(4) * angle2 * k[3]));
    const V cosine2 = V(1) / (V(1) + r2);
    // Twice the derivative by r2. On the axis it multiplies a vanishing x * x, so 0 will do.
    const V twice = keep_if(off_axis, (cosine2 - shrink) / r2) * polynomial +
                    V(2) * shrink * shrink * cosine2 * slope;
    const V scale = shrink * polynomial, pull = by_scale * twice;
    return {g.x * scale + pull * ray.x, g.y * scale + pull * ray.y};
  }
};

constexpr int kMaxDegree = 6;

NG_INLINE double evaluate(const double* coefficients, int degree, double s) {
  double sum = 0;
  for (int i = degree; i >= 0; --i) sum = sum * s + coefficients[i];
  return sum;
}

// The least s > 0 at which a polynomial changes sign, or infinity. A polynomial is monotonic
// between the roots of its derivative, so each derivative's roots bracket those of the one before.
NG_INLINE double first_sign_change(const double (&polynomial)[kMaxDegree + 1]) {
  int degree = 0;
  bool has_negative = false;
  for (int i = 1; i <= kMaxDegree; ++i) {
    if (polynomial[i] != 0) degree = i;
    has_negative |= polynomial[i] < 0;
  }
  if (!has_negative) return kInfinity;
  double roots[kMaxDegree];
  int count = 0;
  for (int order = degree - 1; order >= 0; --order) {
    double derivative[kMaxDegree + 1];
    for (int i = 0; i + order <= degree; ++i) {
      derivative[i] = polynomial[i + order];
      for (int j = 1; j <= order; ++j) derivative[i] *= i + j;
    }
    const auto is_negative = [&](uint64_t bits) NG_LAMBDA {
      return evaluate(derivative, degree - order, bit_cast<double>(bits)) < 0;
    };
    int found = 0;
    uint64_t start = bit_cast<uint64_t>(1e-40);
    for (int piece = 0; piece <= count; ++piece) {
      const uint64_t end = bit_cast<uint64_t>(piece < count ? roots[piece] : 1e40);
      const bool starts_negative = is_negative(start);
      if (starts_negative != is_negative(end)) {
        // Positive doubles are ordered as their bits are, so this ends within 64 steps.
        uint64_t low = start, high = end;
        while (high - low > 1) {
          const uint64_t middle = low + (high - low) / 2;
          (is_negative(middle) == starts_negative ? low : high) = middle;
        }
        roots[found++] = bit_cast<double>(low);
      }
      start = end;
    }
    count = found;
  }
  return count ? roots[0] : kInfinity;
}

// The squared radius (for a fisheye, the squared angle) at which the distorted one stops rising.
NG_INLINE double fold_limit(Lens lens, const double* k) {
  double rising[kMaxDegree + 1] = {};
  if (lens == Lens::kFisheye) {
    for (int i = 0; i <= 4; ++i) rising[i] = i ? (2 * i + 1) * k[i - 1] : 1;
    return first_sign_change(rising);
  }
  const double above[] = {1, k[0], k[1], k[4]}, below[kMaxDegree + 1] = {1, k[5], k[6], k[7]};
  for (int i = 0; i < 4; ++i) {
    for (int j = 0; j < 4; ++j) rising[i + j] += (1 + 2 * i - 2 * j) * above[i] * below[j];
  }
  return smaller(first_sign_change(rising), first_sign_change(below));
}

struct FoldJob {
  Lens lens;
  DType dtype, stored;  // of the limits, and of the coefficients
  const char* coefficients;
  char* limits;
  int width;
  int64_t cameras, camera_stride, step;

  NG_INLINE void solve(int64_t camera) const {
    double k[kLensCoefficients] = {};
    for (int i = 0; i < width; ++i)
      k[i] = load_float<double>(coefficients + camera * camera_stride + i * step, stored);
    store_number(limits + camera * float_size(dtype), dtype, fold_limit(lens, k));
  }
};

}  // namespace numguard
