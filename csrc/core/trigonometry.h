// Functions of an angle that are smooth at 0, where their usual formulas are 0 / 0.
#pragma once

#include "core/lanes.h"

namespace numguard {

// The sum over n of (-s)^n / (2 n + kFirst)!, or its derivative, for s up to (pi / 2)^2.
template <int kFirst, bool kDerivative, class V>
NG_INLINE V alternating_series(V s) {
  using C = Scalar<V>;
  constexpr int kLast = sizeof(C) == 4 ? 6 : 11;
  double term = 1;
  NG_UNROLL
  for (int n = 1; n <= kLast; ++n) term /= -(2 * n + kFirst) * (2 * n + kFirst - 1);
  V sum(C(kDerivative ? kLast * term : term));
  NG_UNROLL
  for (int n = kLast - 1; n >= kDerivative; --n) {
    term *= -(2 * n + kFirst + 2) * (2 * n + kFirst + 1);
    sum = multiply_add(sum, s, V(C(kDerivative ? n * term : n ? term : 1)));
  }
  return sum;
}

// cos(a) and sin(a) / a, from the square of a. CUDA's own sine would take local memory.
template <class V>
struct Turn {
  using C = Scalar<V>;
  V square, cosine, sinc;
  Mask<V> is_small;

  NG_INLINE explicit Turn(V squared_angle) : square(squared_angle) {
    is_small = square <= V(C(M_PI_2 * M_PI_2));
    V rest(0), rest2 = square, sign(1), angle(1);
    if (!all(is_small)) {
      angle = square_root(square);
      const V halves = round_down(angle * V(C(M_1_PI)) + V(0.5));
      rest = angle - halves * V(3.140625) - halves * V(C(9.6765358979323846e-4));
      // An angle whose last place is worth a radian may land anywhere.
      rest = keep_if(magnitude(rest) < V(C(1.6)), rest);
      rest2 = select(is_small, square, rest * rest);
      sign = select(is_small || round_down(halves * V(0.5)) * V(2) == halves, sign, -sign);
    }
    cosine = sign * alternating_series<0, false>(rest2);
    sinc = alternating_series<1, false>(rest2);
    if (!all(is_small)) sinc = select(is_small, sinc, sign * sinc * rest / angle);
  }

  // By the square. That of the cosine is -sinc / 2.
  NG_INLINE V sinc_slope() const {
    const V near = alternating_series<1, true>(square);
    return all(is_small) ? near : select(is_small, near, (cosine - sinc) / (square + square));
  }
};

// atan2(r, z) / r, from the square of r: what turns a vector's part across an axis into its angle
// from that axis. r^2 + z^2 must be in range. Straight behind, the ratio has no limit.
template <class V>
struct AngleRatio {
  V r2, z, angle, ratio;
  Mask<V> on_axis;

  NG_INLINE AngleRatio(V r2, V z) : r2(r2), z(z) {
    const V r = square_root(r2);
    angle = arc_tangent(r, z), on_axis = r2 <= z * z * V(0x1p-60);
    ratio = select(on_axis, V(1), angle) / select(on_axis, z, r);
  }

  NG_INLINE V by_z() const { return V(-1) / (r2 + z * z); }
  // Twice the derivative by r2. Its rounding error grows as 1 / r2, so it must multiply a square.
  NG_INLINE V twice_by_r2() const { return keep_if(!on_axis, (-by_z() * z - ratio) / r2); }
};

}  // namespace numguard
