// Eigenvectors and singular vectors by Jacobi's rotations. They work on the matrix itself and never
// on its square, and stop by a test that is relative to each pair. So the small values of a
// needle-like matrix keep what digits its entries give them.
#pragma once

#include <type_traits>

#include "core/estimates.h"
#include "core/small/job.h"

namespace numguard {

// The pairs of two or three vectors are (0, 1), (0, 2) and (1, 2).
template <int N>
constexpr int kPairs = N * (N - 1) / 2;
NG_INLINE constexpr int first_of_pair(int pair) { return pair / 2; }
NG_INLINE constexpr int second_of_pair(int pair) { return pair == 0 ? 1 : 2; }

// A power of two that brings the largest entry to where fourth powers have the most room.
template <class V>
struct WorkingScale {
  using C = Scalar<V>;
  static constexpr bool kDouble = sizeof(C) == 8;
  V up, down;

  NG_INLINE explicit WorkingScale(V largest) {
    largest = maximum(largest, V(C(kDouble ? 0x1p-770 : 0x1p-98)));
    const V exponent_bits(static_cast<C>(kInfinity));
    if constexpr (std::is_floating_point_v<V>) {
      using Bits = std::conditional_t<kDouble, uint64_t, uint32_t>;
      largest = bit_cast<V>(bit_cast<Bits>(largest) & bit_cast<Bits>(exponent_bits));
    } else {
      largest = V::from_bits(largest.bits() & exponent_bits.bits());
    }
    down = largest * V(C(kDouble ? 0x1p-252 : 0x1p-28)), up = V(1) / down;
  }
};

// The rotation that makes the matrix [[first, between], [between, second]] diagonal.
template <class V>
struct JacobiRotation {
  using C = Scalar<V>;
  static constexpr int kMostSweeps = 10;  // four are usual
  static constexpr C kLeastSquare = sizeof(C) == 4 ? 0x1p-120 : 0x1p-1000;
  V tangent, cosine, sine;

  NG_INLINE static Mask<V> is_needed(V first, V second, V between, C tolerance) {
    return between * between >
           multiply_add(magnitude(first * second), V(tolerance * tolerance), V(kLeastSquare));
  }

  NG_INLINE JacobiRotation(V first, V second, V between, Mask<V> needed) {
    const V half_gap = V(0.5) * (second - first);
    const V radius = rough_root(multiply_add(half_gap, half_gap, between * between));
    const V sum = half_gap + select(half_gap < V(0), -radius, radius);
    tangent = keep_if(needed, rough_quotient(between, sum));
    cosine = inverse_root(multiply_add(tangent, tangent, V(1))), sine = tangent * cosine;
  }

  NG_INLINE void turn(V& first, V& second) const {
    const V turned = multiply_add(cosine, first, -sine * second);
    second = multiply_add(cosine, second, sine * first), first = turned;
  }
};

// Values with one set of vectors, or two. `vectors[set][k]` belongs to value k.
template <class V, int N, int kSets>
struct Spectrum {
  V values[N], vectors[kSets][N][N];
  V probe;  // NaN if the matrix is not finite
};

// Of the lower triangle of `x`. The values rise.
template <class V, int N>
struct Eigenvectors : Spectrum<V, N, 1> {
  NG_INLINE explicit Eigenvectors(const V* x) {
    using Rotation = JacobiRotation<V>;
    V m[N * N], between[kPairs<N>];
    V* const values = this->values;
    auto& v = this->vectors[0];
    read_symmetric<N>(x, m);
    this->probe = probe_of<N * N>(m);
    const WorkingScale<V> scale(largest_magnitude<N * N>(m));
    NG_EACH (i, N) values[i] = m[i * N + i] * scale.up;
    NG_EACH (p, kPairs<N>) between[p] = m[first_of_pair(p) * N + second_of_pair(p)] * scale.up;
    NG_EACH (i, N)
      NG_EACH (j, N) v[i][j] = V(i == j);
    int sweeps = 1;  // one more than the last that turned anything
    NG_NO_UNROLL
    for (int sweep = 0; sweep < sweeps; ++sweep) {
      const int with_another = smaller(sweep + 2, N == 2 ? 1 : Rotation::kMostSweeps);
      NG_EACH (p, kPairs<N>) {
        const int i = first_of_pair(p), j = second_of_pair(p);
        const Mask<V> needed =
            Rotation::is_needed(values[i], values[j], between[p], kEpsilon<Scalar<V>> / 2);
        if (!any(needed)) continue;
        const Rotation rotation(values[i], values[j], between[p], needed);
        values[i] = multiply_add(-rotation.tangent, between[p], values[i]);
        values[j] = multiply_add(rotation.tangent, between[p], values[j]);
        between[p] = keep_if(!needed, between[p]), sweeps = with_another;
        if constexpr (N == 3) rotation.turn(between[p == 0], between[p == 2 ? 1 : 2]);
        NG_EACH (k, N) rotation.turn(v[i][k], v[j][k]);
      }
    }
    NG_EACH (p, kPairs<N>) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      const Mask<V> is_larger = values[i] > values[j];
      exchange_if(is_larger, values[i], values[j]);
      NG_EACH (k, N) exchange_if(is_larger, v[i][k], v[j][k]);
    }
    NG_EACH (i, N) values[i] = values[i] * scale.down;
  }
};

// U and V are both rotations, so the last value has the sign of the determinant. The values fall in
// magnitude, and are in units of `scale.down`.
template <class V, int N>
struct SignedSvd : Spectrum<V, N, 2> {
  using Rotation = JacobiRotation<V>;
  WorkingScale<V> scale;

  NG_INLINE explicit SignedSvd(const V* x) : scale(largest_magnitude<N * N>(x)) {
    auto &u = this->vectors[0], &v = this->vectors[1];
    this->probe = probe_of<N * N>(x);
    NG_EACH (i, N)
      NG_EACH (j, N) u[j][i] = x[i * N + j] * scale.up, v[i][j] = V(i == j);
    int sweeps = 1;  // one more than the last that turned anything
    NG_NO_UNROLL
    for (int sweep = 0; sweep < sweeps; ++sweep) {
      const int with_another = smaller(sweep + 2, int{Rotation::kMostSweeps});
      NG_EACH (p, kPairs<N>) {
        const int i = first_of_pair(p), j = second_of_pair(p);
        const V first = fused_dot<N>(u[i], u[i]), second = fused_dot<N>(u[j], u[j]);
        const V between = fused_dot<N>(u[i], u[j]);
        // Less than this would chase the rounding of the products.
        const Mask<V> needed = Rotation::is_needed(first, second, between, 2 * kEpsilon<Scalar<V>>);
        if (!any(needed)) continue;
        const Rotation rotation(first, second, between, needed);
        NG_EACH (k, N) rotation.turn(u[i][k], u[j][k]), rotation.turn(v[i][k], v[j][k]);
        sweeps = with_another;
      }
    }
    V squares[N];
    NG_EACH (i, N) squares[i] = fused_dot<N>(u[i], u[i]);
    NG_EACH (p, kPairs<N>) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      const Mask<V> is_smaller = squares[i] < squares[j];
      exchange_if(is_smaller, squares[i], squares[j]);
      NG_EACH (set, 2)
        NG_EACH (k, N) {  // a quarter turn, which keeps the determinant
          V &first = this->vectors[set][i][k], &second = this->vectors[set][j][k];
          const V before = first;
          first = select(is_smaller, second, first), second = select(is_smaller, -before, second);
        }
    }
    normalise_columns(squares);
  }

 private:
  // The columns are at right angles now, except for those that are only rounding, or 0.
  NG_INLINE void normalise_columns(const V* squares) {
    V* const values = this->values;
    auto& u = this->vectors[0];
    const auto normalise = [](V* column, V length) NG_LAMBDA {
      CorrectedDivisor<V> by;
      by.set(length);
      NG_EACH (k, N) column[k] = by.divide(column[k]);
    };
    values[0] = square_root(squares[0]);
    normalise(u[0], values[0]);
    NG_EACH (k, N) u[0][k] = select(squares[0] > V(0), u[0][k], V(k == 0));
    V last[N];
    if constexpr (N == 2) {
      last[0] = -u[0][1], last[1] = u[0][0];
    } else {
      const V along = fused_dot<N>(u[0], u[1]);
      NG_EACH (k, N) u[1][k] = multiply_add(-along, u[0][k], u[1][k]);
      const V rest = fused_dot<N>(u[1], u[1]);
      V length = square_root(rest);
      values[1] = select(length < values[0], length, values[0]);
      const Mask<V> has_direction =
          rest > multiply_add(V(0.5), squares[1], V(Rotation::kLeastSquare * 0x1p20f));
      if (!NG_LIKELY(all(has_direction))) {
        // What is left of the second axis, or of the first if that is little.
        const Mask<V> takes_second = magnitude(u[0][1]) < V(0.75);
        const V share = select(takes_second, u[0][1], u[0][0]);
        NG_EACH (k, N) {
          const V axis = select(takes_second, V(k == 1), V(k == 0));
          u[1][k] = select(has_direction, u[1][k], multiply_add(-share, u[0][k], axis));
        }
        length = square_root(fused_dot<N>(u[1], u[1]));
      }
      normalise(u[1], length);
      NG_EACH (k, N) {
        const int i = (k + 1) % 3, j = (k + 2) % 3;
        last[k] = multiply_add(u[0][i], u[1][j], -u[0][j] * u[1][i]);
      }
    }
    const V value = fused_dot<N>(last, u[N - 1]), most = values[N - 2];
    values[N - 1] = select(magnitude(value) < most, value, with_sign(most, value));
    NG_EACH (k, N) u[N - 1][k] = last[k];
  }
};

template <class V, int N>
struct SingularVectors : SignedSvd<V, N> {
  NG_INLINE explicit SingularVectors(const V* x) : SignedSvd<V, N>(x) {
    V* const last = this->vectors[0][N - 1];
    NG_EACH (k, N) last[k] = select(this->values[N - 1] < V(0), -last[k], last[k]);
    NG_EACH (i, N) this->values[i] = magnitude(this->values[i]) * this->scale.down;
  }
};

}  // namespace numguard
