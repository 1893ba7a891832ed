// A power for 16-bit results, from the hardware's own logarithm and exponential.
#pragma once

#include "cuda/lanes.h"

namespace numguard::cuda {

struct RoughPower {
  // Off by less than a hundredth of a 16-bit result's last place. It holds for a normal or zero x,
  // |y| <= 16 and a normal result, and says if that was so.
  NG_DEVICE static bool try_one(float x, float y, float& result) {
    const float exponent = rough_log2(x) * y;
    result = rough_exp2(exponent);
    return ((fabsf(exponent) < 125) & (fabsf(y) <= 16)) | (!bit_cast<uint32_t>(x) & (y > 0));
  }

  // No lane's result depends on its neighbours.
  template <int N>
  NG_DEVICE static Lanes<float, N> of(Lanes<float, N> x, Lanes<float, N> y) {
    Lanes<float, N> result;
    Flags<N> holds;
    NG_UNROLL
    for (int i = 0; i < N; ++i) holds.lane[i] = try_one(x.lane[i], y.lane[i], result.lane[i]);
    if (NG_LIKELY(all(holds))) return result;
    NG_UNROLL
    for (int i = 0; i < N; ++i) result.lane[i] = either(x.lane[i], y.lane[i]);
    return result;
  }

 private:
  static NG_SHARED_CODE float either(float x, float y) {
    float result;
    return try_one(x, y, result) ? result : power(x, y);
  }
};

}  // namespace numguard::cuda
