// The rotation nearest to a 3 x 3 matrix: R of its polar decomposition M = R S. Row by row.
#pragma once

#include "core/cofactors.h"
#include "core/fixed.h"

namespace numguard {

// To rounding.
template <class V>
NG_INLINE Mask<V> is_rotation(const V* m) {
  // Two rows of length 1 at a right angle, whose cross product is the third.
  const auto plus_dot = [](const V* a, const V* b, V start) NG_LAMBDA {
    return multiply_add(a[0], b[0], multiply_add(a[1], b[1], multiply_add(a[2], b[2], start)));
  };
  const V errors[] = {plus_dot(m, m, V(-1)),
                      plus_dot(m + 3, m + 3, V(-1)),
                      plus_dot(m, m + 3, V(0)),
                      multiply_add(m[2], m[4], m[6]) - m[1] * m[5],
                      multiply_add(m[0], m[5], m[7]) - m[2] * m[3],
                      multiply_add(m[1], m[3], m[8]) - m[0] * m[4]};
  const V squares = plus_dot(errors, errors, plus_dot(errors + 3, errors + 3, V(0)));
  constexpr Scalar<V> kMost = 16 * kEpsilon<Scalar<V>>;
  return squares <= V(kMost * kMost);
}

// Divides by a size through its reciprocal, which by itself could overflow or lose digits.
template <class V>
struct Per {
  V first, second;

  NG_INLINE explicit Per(V size)
      : first(select(size < V(0x1p-60), V(0x1p30), select(size > V(0x1p60), V(0x1p-30), V(1)))),
        second(V(1) / (size * first)) {}
  NG_INLINE V operator()(V x) const { return x * first * second; }
};

template <class V>
struct NearestRotation {
  using C = Scalar<V>;
  static constexpr C kEps = kEpsilon<C>;
  V r[9];
  V probe = V(0);    // NaN if the matrix is not finite
  Mask<V> is_given;  // the matrix is a rotation to rounding, so it is taken as it is
  Mask<V> exists;    // the matrix is finite, and neither a mirror nor singular

  NG_INLINE explicit NearestRotation(const V* m) {
    is_given = is_rotation(m), exists = is_given;
    NG_UNROLL
    for (int i = 0; i < 9; ++i) r[i] = m[i];
    if (!NG_LIKELY(all(is_given))) search();
  }

  // From the gradient of a small turn w, which makes R into R (1 + [w]x), to that of the matrix.
  NG_INLINE void backward(const V* m, const V* by_turn, V* by) const {
    V pull[3];
    NG_UNROLL
    for (int i = 0; i < 3; ++i) pull[i] = V(0.5) * by_turn[i];
    if (!NG_LIKELY(all(is_given))) against_stretch(m, by_turn, pull);
    NG_UNROLL
    for (int n = 0; n < 9; ++n) {
      const int row = n / 3 * 3, j = (n + 1) % 3, k = (n + 2) % 3;
      by[n] = r[row + j] * pull[k] - r[row + k] * pull[j];
    }
  }

 private:
  // Newton's iteration. A matrix and its cofactors have the same nearest rotation, as has their
  // sum, whose singular values are closer together. With both scaled alike, two steps bring any
  // matrix near, and each further one doubles the digits.
  NG_INLINE void search() {
    probe = probe_of<9>(r);
    const Per<V> per(largest_magnitude<9>(r));
    V c[9];
    NG_UNROLL
    for (int i = 0; i < 9; ++i) r[i] = select(is_given, r[i], per(r[i]));
    cofactors(r, c);
    V terms(0);  // of the determinant, which must stand out from their rounding
    NG_UNROLL
    for (int i = 0; i < 3; ++i) {
      const int j = (i + 1) % 3, k = (i + 2) % 3;
      terms = terms +
              magnitude(r[i]) * (magnitude(r[3 + j] * r[6 + k]) + magnitude(r[3 + k] * r[6 + j]));
    }
    const V smallest(sizeof(C) == 4 ? 0x1p-120 : 0x1p-1000);
    exists = dot<3>(r, c) > V(8 * kEps) * terms + smallest;
    Mask<V> moves = exists && !is_given;
    NG_NO_UNROLL
    for (int step = 0; step < 12 && any(moves); ++step) {
      const V own = V(1) / largest_magnitude<9>(r), other = V(1) / largest_magnitude<9>(c);
      V apart(0);
      NG_UNROLL
      for (int i = 0; i < 9; ++i) {
        apart = maximum(apart, magnitude(r[i] * own - c[i] * other));
        r[i] = select(moves, r[i] * own + c[i] * other, r[i]);
      }
      moves = moves && apart * apart > V(kEps);
      cofactors(r, c);
    }
    const V scale = select(is_given, V(1), square_root(V(3) / dot<9>(r, r)));
    NG_UNROLL
    for (int i = 0; i < 9; ++i) r[i] = r[i] * scale;
  }

  // A change dM turns R by the w that solves (trace(S) - S) w = vee(R^T dM - dM^T R). This solves
  // that system for `by_turn`.
  NG_INLINE void against_stretch(const V* m, const V* by_turn, V* pull) const {
    const Per<V> per(largest_magnitude<9>(m));
    const auto stretch = [&](int i, int j) NG_LAMBDA {
      return r[i] * per(m[j]) + r[3 + i] * per(m[3 + j]) + r[6 + i] * per(m[6 + j]);
    };
    const V xx = stretch(0, 0), yy = stretch(1, 1), zz = stretch(2, 2);
    const V xy = -stretch(0, 1), xz = -stretch(0, 2), yz = -stretch(1, 2);
    const V system[] = {yy + zz, xy, xz, xy, xx + zz, yz, xz, yz, xx + yy};
    V c[9];
    cofactors(system, c);
    const V inverse = V(1) / dot<3>(system, c);
    NG_UNROLL
    for (int i = 0; i < 3; ++i)
      pull[i] = select(is_given, pull[i], per(dot<3>(c + 3 * i, by_turn) * inverse));
  }
};

}  // namespace numguard
