// The rule for the rotation that is nearest to any 3 x 3 matrix, be it a mirror or flat.
// core/nearest_rotation.h is quicker, but only for a positive determinant.
#pragma once

#include "core/rotation.h"
#include "core/small/jacobi.h"

namespace numguard {

struct Procrustes {
  static constexpr const char* kName = "nearest_rotation";
  static constexpr int kInputs = 1;
  static constexpr Width kIn = kRotationMatrix, kOut = kRotationMatrix;

  // Whether the last two values, with their signs, add up to more than rounding the entries could
  // move them. If not, any turn about the first vector is as near.
  template <class V>
  NG_INLINE static Mask<V> is_unique(const V* x, const SignedSvd<V, 3>& svd) {
    V spread[2][3], blur(0);
    NG_EACH (set, 2)
      NG_EACH (k, 3) {
        spread[set][k] = magnitude(svd.vectors[set][1][k]) + magnitude(svd.vectors[set][2][k]);
      }
    NG_EACH (i, 3) {
      V sizes[3];
      NG_EACH (j, 3) sizes[j] = magnitude(x[3 * i + j]) * svd.scale.up;
      blur = multiply_add(spread[0][i], fused_dot<3>(sizes, spread[1]), blur);
    }
    // Below this the values have not converged.
    const V least(Scalar<V>(sizeof(Scalar<V>) == 4 ? 0x1p-18 : 0x1p-220));
    return svd.values[1] + svd.values[2] > multiply_add(V(2 * kEpsilon<Scalar<V>>), blur, least);
  }

  template <class V, class O, class Tally>
  NG_INLINE static Mask<V> forward(const V* x, V* out, const O&, Tally& tally) {
    const SignedSvd<V, 3> svd(x);
    const auto &u = svd.vectors[0], &v = svd.vectors[1];
    NG_EACH (i, 3)
      NG_EACH (j, 3) {
        out[3 * i + j] = u[0][i] * v[0][j];
        NG_EACH (k, 2) out[3 * i + j] = multiply_add(u[k + 1][i], v[k + 1][j], out[3 * i + j]);
      }
    const Mask<V> finite = svd.probe == V(0), genuine = finite && is_unique(x, svd);
    if (NG_LIKELY(all(genuine))) return genuine;
    tally.add(kDomain, finite && !genuine);
    or_identity<Procrustes>(finite, kDomain, svd.probe, out, tally);
    return genuine;
  }

  // Only sums of values divide, so equal ones are nothing special.
  template <class V, class O, class Tally>
  NG_INLINE static void backward(const V* g, const V* x, V* by, const O& options, Tally& tally) {
    const SignedSvd<V, 3> svd(x);
    const auto &u = svd.vectors[0], &v = svd.vectors[1];
    const Mask<V> passes = svd.probe == V(0) && is_unique(x, svd);
    V pulled[3][3];  // the gradient times each right vector
    NG_EACH (k, 3)
      NG_EACH (i, 3) pulled[k][i] = fused_dot<3>(g + 3 * i, v[k]);
    V turns[3];  // about each vector
    NG_EACH (k, 3) {
      const int i = (k + 1) % 3, j = (k + 2) % 3;
      turns[k] = (fused_dot<3>(u[i], pulled[j]) - fused_dot<3>(u[j], pulled[i])) *
                 (svd.scale.up / (svd.values[i] + svd.values[j]));
    }
    NG_EACH (n, 9) by[n] = V(0);
    NG_EACH (k, 3)
      NG_EACH (column, 3) {
        const int i = (k + 1) % 3, j = (k + 2) % 3;
        const V half = multiply_add(turns[j], v[i][column], -turns[i] * v[j][column]);
        NG_EACH (row, 3) by[3 * row + column] = multiply_add(u[k][row], half, by[3 * row + column]);
      }
    finish_gradients<Procrustes>(passes, g, by, options, tally);
  }
};

}  // namespace numguard
