// Rules for rotations. Each goes through a quaternion (w, x, y, z), in which neither the identity
// nor half a turn is special. A matrix stands for its nearest rotation, and what has none for the
// identity.
#pragma once

#include "core/fixed.h"
#include "core/nearest_rotation.h"
#include "core/trigonometry.h"

namespace numguard {

constexpr Width kNumber{0, 1}, kAxisAngle{1, 3}, kQuaternion{1, 4}, kRotationMatrix{2, 3};

// A vector's length and direction, with no under- or overflow inside.
template <class V, int kSize>
struct Direction {
  using C = Scalar<V>;
  V unit[kSize], scale, root, inverse;  // the length is root / scale
  Mask<V> exists;

  NG_INLINE explicit Direction(const V* x) : scale(1) {
    constexpr bool kDouble = sizeof(C) == 8;
    V squares = dot<kSize>(x, x);
    const Mask<V> is_tiny = squares <= V(C(kDouble ? 0x1p-900 : 0x1p-80));
    exists = !is_tiny && is_finite(squares);
    NG_UNROLL
    for (int i = 0; i < kSize; ++i) unit[i] = x[i];
    if (!NG_LIKELY(all(exists))) {
      scale = select(is_tiny, V(C(kDouble ? 0x1p600 : 0x1p100)), scale);
      scale = select(is_finite(squares), scale, V(C(kDouble ? 0x1p-600 : 0x1p-90)));
      NG_UNROLL
      for (int i = 0; i < kSize; ++i) unit[i] = x[i] * scale;
      squares = dot<kSize>(unit, unit), exists = squares > V(0) && is_finite(squares);
    }
    root = square_root(squares), inverse = V(1) / root;
    NG_UNROLL
    for (int i = 0; i < kSize; ++i) unit[i] = unit[i] * inverse;
  }

  // From the gradient of `unit` to that of the vector.
  NG_INLINE void backward(const V* g, V* by) const {
    const V along = dot<kSize>(g, unit);
    NG_UNROLL
    for (int i = 0; i < kSize; ++i) by[i] = (g[i] - unit[i] * along) * inverse * scale;
  }
};

// Of a unit quaternion, row by row.
template <class V>
NG_INLINE void matrix_of(const V* q, V* m) {
  const V x2 = q[1] + q[1], y2 = q[2] + q[2], z2 = q[3] + q[3];
  const V xx = x2 * q[1], yy = y2 * q[2], zz = z2 * q[3];
  const V xy = x2 * q[2], xz = x2 * q[3], yz = y2 * q[3];
  const V wx = x2 * q[0], wy = y2 * q[0], wz = z2 * q[0];
  m[0] = V(1) - (yy + zz), m[1] = xy - wz, m[2] = xz + wy;
  m[3] = xy + wz, m[4] = V(1) - (xx + zz), m[5] = yz - wx;
  m[6] = xz - wy, m[7] = yz + wx, m[8] = V(1) - (xx + yy);
}

template <class V>
NG_INLINE void matrix_of_backward(const V* q, const V* g, V* by) {
  const V wx = g[7] - g[5], wy = g[2] - g[6], wz = g[3] - g[1];
  const V xy = g[1] + g[3], xz = g[2] + g[6], yz = g[5] + g[7], two(2);
  by[0] = two * (q[1] * wx + q[2] * wy + q[3] * wz);
  by[1] = two * (q[0] * wx + q[2] * xy + q[3] * xz - two * q[1] * (g[4] + g[8]));
  by[2] = two * (q[0] * wy + q[1] * xy + q[3] * yz - two * q[2] * (g[0] + g[8]));
  by[3] = two * (q[0] * wz + q[1] * xz + q[2] * yz - two * q[3] * (g[0] + g[4]));
}

// A matrix's quaternion with w >= 0, but not of unit length. The products 4 q_i q_j are linear in
// the matrix, and the row of them with the largest square loses no digits.
template <class V>
struct Pivoted {
  V q[4];
  Mask<V> by_second, by_fourth, by_last_two;

  NG_INLINE explicit Pivoted(const V* m) {
    const V ww = V(1) + m[0] + (m[4] + m[8]), xx = V(1) + m[0] - (m[4] + m[8]);
    const V yy = V(1) - m[0] + (m[4] - m[8]), zz = V(1) - m[0] - (m[4] - m[8]);
    const V wx = m[7] - m[5], wy = m[2] - m[6], wz = m[3] - m[1];
    const V xy = m[1] + m[3], xz = m[2] + m[6], yz = m[5] + m[7];
    by_second = xx > ww, by_fourth = zz > yy;
    by_last_two = select(by_fourth, zz, yy) > select(by_second, xx, ww);
    const V w = pick(ww, wx, wy, wz), sign = select(w < V(0), V(-1), V(1));
    q[0] = magnitude(w), q[1] = sign * pick(wx, xx, xy, xz);
    q[2] = sign * pick(wy, xy, yy, yz), q[3] = sign * pick(wz, xz, yz, zz);
  }

  NG_INLINE V pick(V first, V second, V third, V fourth) const {
    return select(by_last_two, select(by_fourth, fourth, third), select(by_second, second, first));
  }

  // From the gradient of `q` to that of a small turn: on the matrix's right, or with a `side` of -1
  // the opposite turn on its left.
  NG_INLINE void torque(const V* g, V side, V* by) const {
    NG_UNROLL
    for (int i = 1; i < 4; ++i) {
      const int j = i % 3 + 1, k = j % 3 + 1;
      by[i - 1] = V(0.5) * (side * (q[0] * g[i] - g[0] * q[i]) - (q[j] * g[k] - q[k] * g[j]));
    }
  }
};

// Counts the rows that are not genuine, and gives them the identity. `probe` is of the inputs.
template <class Rule, class V, class Tally>
NG_INLINE Mask<V> or_identity(Mask<V> genuine, Reason if_finite, V probe, V* out, Tally& tally) {
  if (NG_LIKELY(all(genuine))) return genuine;
  blame(!genuine, tally).when(!(probe == V(0)), kNonfiniteInput).otherwise(if_finite);
  constexpr int kCount = Rule::kOut.count();
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) out[i] = select(genuine, out[i], V(kCount > 3 && i % 4 == 0));
  return genuine;
}

struct AxisAngleToMatrix {
  static constexpr const char* kName = "axis_angle_to_matrix";
  static constexpr int kInputs = 1;
  static constexpr Width kIn = kAxisAngle, kOut = kRotationMatrix;

  template <class V>
  NG_INLINE static Turn<V> half_turn(const V* x, V* q) {
    const Turn<V> half(dot<3>(x, x) * V(0.25));
    q[0] = half.cosine;
    NG_UNROLL
    for (int i = 0; i < 3; ++i) q[1 + i] = V(0.5) * half.sinc * x[i];
    return half;
  }

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O&, Tally& tally) {
    V q[4];
    const Turn<V> half = half_turn(x, q);
    matrix_of(q, out);
    return or_identity<AxisAngleToMatrix>(is_finite(half.square), kOverflow, probe_of<3>(x), out,
                                          tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    V q[4], by_q[4];
    const Turn<V> half = half_turn(x, q);
    matrix_of_backward(q, g, by_q);
    const V pull = V(0.25) * (dot<3>(by_q + 1, x) * half.sinc_slope() - by_q[0] * half.sinc);
    NG_UNROLL
    for (int i = 0; i < 3; ++i) by[i] = V(0.5) * half.sinc * by_q[1 + i] + pull * x[i];
    finish_gradients<AxisAngleToMatrix>(is_finite(half.square), g, by, options, tally);
  }
};

struct QuaternionToMatrix {
  static constexpr const char* kName = "quaternion_to_matrix";
  static constexpr int kInputs = 1;
  static constexpr Width kIn = kQuaternion, kOut = kRotationMatrix;

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O&, Tally& tally) {
    const Direction<V, 4> q(x);
    matrix_of(q.unit, out);
    return or_identity<QuaternionToMatrix>(q.exists, kZeroDenominator, probe_of<4>(x), out, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    const Direction<V, 4> q(x);
    V by_unit[4];
    matrix_of_backward(q.unit, g, by_unit), q.backward(by_unit, by);
    finish_gradients<QuaternionToMatrix>(q.exists, g, by, options, tally);
  }
};

struct MatrixToQuaternion {
  static constexpr const char* kName = "matrix_to_quaternion";
  static constexpr int kInputs = 1;
  static constexpr Width kIn = kRotationMatrix, kOut = kQuaternion;

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O&, Tally& tally) {
    const NearestRotation<V> nearest(x);
    const Direction<V, 4> q(Pivoted<V>(nearest.r).q);
    NG_UNROLL
    for (int i = 0; i < 4; ++i) out[i] = q.unit[i];
    return or_identity<MatrixToQuaternion>(nearest.exists, kDomain, nearest.probe, out, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    const NearestRotation<V> nearest(x);
    const Pivoted<V> row(nearest.r);
    V by_row[4], by_turn[3];
    Direction<V, 4>(row.q).backward(g, by_row), row.torque(by_row, V(1), by_turn);
    nearest.backward(x, by_turn, by);
    finish_gradients<MatrixToQuaternion>(nearest.exists, g, by, options, tally);
  }
};

struct MatrixToAxisAngle {
  static constexpr const char* kName = "matrix_to_axis_angle";
  static constexpr int kInputs = 1;
  static constexpr Width kIn = kRotationMatrix, kOut = kAxisAngle;

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O&, Tally& tally) {
    const NearestRotation<V> nearest(x);
    const Pivoted<V> row(nearest.r);
    const AngleRatio<V> half(dot<3>(row.q + 1, row.q + 1), row.q[0]);
    NG_UNROLL
    for (int i = 0; i < 3; ++i) out[i] = V(2) * half.ratio * row.q[1 + i];
    return or_identity<MatrixToAxisAngle>(nearest.exists, kDomain, nearest.probe, out, tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    const NearestRotation<V> nearest(x);
    const Pivoted<V> row(nearest.r);
    const AngleRatio<V> half(dot<3>(row.q + 1, row.q + 1), row.q[0]);
    const V by_ratio = V(2) * dot<3>(g, row.q + 1), pull = by_ratio * half.twice_by_r2();
    V by_row[4] = {by_ratio * half.by_z()}, by_turn[3];
    NG_UNROLL
    for (int i = 0; i < 3; ++i) by_row[1 + i] = V(2) * half.ratio * g[i] + pull * row.q[1 + i];
    row.torque(by_row, V(1), by_turn), nearest.backward(x, by_turn, by);
    finish_gradients<MatrixToAxisAngle>(nearest.exists, g, by, options, tally);
  }
};

// The quaternion, of any length, that leads from one matrix to the next.
template <class V>
struct BetweenMatrices {
  static constexpr Width kIn = kRotationMatrix;
  static constexpr Reason kIfFinite = kDomain;
  struct Product {
    V m[9];
    NG_INLINE Product(const V* a, const V* b) {
      NG_UNROLL
      for (int n = 0; n < 9; ++n) {
        const int i = n / 3, j = n % 3;
        m[n] = a[i] * b[j] + a[3 + i] * b[3 + j] + a[6 + i] * b[6 + j];
      }
    }
  };
  const V* x;
  NearestRotation<V> a, b;
  Pivoted<V> row;

  NG_INLINE explicit BetweenMatrices(const V* x) : x(x), a(x), b(x + 9), row(Product(a.r, b.r).m) {}
  NG_INLINE const V* quaternion() const { return row.q; }
  NG_INLINE Mask<V> exists() const { return a.exists && b.exists; }
  // Not from the inputs, which then need no registers.
  NG_INLINE V probe(const V*) const { return a.probe + b.probe; }

  NG_INLINE void backward(const V* g, V* by) const {
    V by_turn[3];
    row.torque(g, V(-1), by_turn), a.backward(x, by_turn, by);
    row.torque(g, V(1), by_turn), b.backward(x + 9, by_turn, by + 9);
  }
};

template <class V>
struct BetweenQuaternions {
  static constexpr Width kIn = kQuaternion;
  static constexpr Reason kIfFinite = kZeroDenominator;
  Direction<V, 4> a, b;
  V q[4];

  // p q, or with a `sign` of -1 the same with the conjugate of p. Equal ones cancel exactly.
  NG_INLINE static void multiply(const V* p, V sign, const V* q, V* out) {
    out[0] = p[0] * q[0] - sign * dot<3>(p + 1, q + 1);
    NG_UNROLL
    for (int i = 1; i < 4; ++i) {
      const int j = i % 3 + 1, k = j % 3 + 1;
      out[i] = (p[0] * q[i] + sign * p[i] * q[0]) + sign * (p[j] * q[k] - p[k] * q[j]);
    }
  }

  NG_INLINE explicit BetweenQuaternions(const V* x) : a(x), b(x + 4) {
    multiply(a.unit, V(-1), b.unit, q);
  }
  NG_INLINE const V* quaternion() const { return q; }
  NG_INLINE Mask<V> exists() const { return a.exists && b.exists; }
  NG_INLINE V probe(const V* x) const { return probe_of<8>(x); }

  NG_INLINE void backward(const V* g, V* by) const {
    const V conjugate[] = {g[0], -g[1], -g[2], -g[3]};
    V by_unit[4];
    multiply(b.unit, V(1), conjugate, by_unit), a.backward(by_unit, by);
    multiply(a.unit, V(1), g, by_unit), b.backward(by_unit, by + 4);
  }
};

// The angle has a kink at 0 and at half a turn, as |x| has at 0.
template <template <class> class Between>
struct RotationAngle {
  static constexpr const char* kName = "rotation_angle";
  static constexpr int kInputs = 2;
  static constexpr Width kIn = Between<float>::kIn, kOut = kNumber;

  template <class V>
  NG_INLINE static Mask<V> is_smooth(const Between<V>& between, const Direction<V, 3>& axis) {
    return between.exists() && axis.exists && !(between.quaternion()[0] == V(0));
  }

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O& options, Tally& tally) {
    const Between<V> between(x);
    const V* const q = between.quaternion();
    const Direction<V, 3> axis(q + 1);
    out[0] = V(2) * arc_tangent(axis.root / axis.scale, magnitude(q[0]));
    const Mask<V> smooth = is_smooth(between, axis);
    if (NG_LIKELY(all(smooth))) return smooth;
    if (options.gradient_wanted) tally.add(kDomain, between.exists() && !smooth);
    return or_identity<RotationAngle>(between.exists(), between.kIfFinite, between.probe(x), out,
                                      tally);
  }

  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    const Between<V> between(x);
    const V* const q = between.quaternion();
    const Direction<V, 3> axis(q + 1);
    const V across = axis.root / axis.scale, pull = V(2) * g[0] / (across * across + q[0] * q[0]);
    V by_q[4] = {-pull * with_sign(across, q[0])};
    NG_UNROLL
    for (int i = 0; i < 3; ++i) by_q[1 + i] = pull * magnitude(q[0]) * axis.unit[i];
    between.backward(by_q, by);
    finish_gradients<RotationAngle>(is_smooth(between, axis), g, by, options, tally);
  }
};

}  // namespace numguard
