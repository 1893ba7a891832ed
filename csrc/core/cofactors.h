// The cofactors of a 3 x 3 matrix: its inverse's transpose, times its determinant.
#pragma once

#include "core/platform.h"

namespace numguard {

// Row by row. The rows of `m` are `kStep` numbers apart.
template <int kStep = 3, class V>
NG_INLINE void cofactors(const V* m, V* out) {
  NG_UNROLL
  for (int n = 0; n < 9; ++n) {
    const int a = (n / 3 + 1) % 3 * kStep, b = (n / 3 + 2) % 3 * kStep;
    const int j = (n + 1) % 3, k = (n + 2) % 3;
    out[n] = m[a + j] * m[b + k] - m[a + k] * m[b + j];
  }
}

}  // namespace numguard
