// A tally that keeps a rule on its fast path, with no branch, and learns whether that was right.
#pragma once

#include "cuda/lanes.h"

namespace numguard::cuda {

struct Hope {
  bool held = true;

  template <class Mask>
  NG_DEVICE friend bool holds(Mask mask, Hope& hope) {
    return hope.held &= all(mask), true;
  }
  template <class Mask>
  NG_DEVICE void add(Reason, Mask) {}
};

// The compiler's own steps for a division, so the same bits. But several share one reciprocal, and
// none branches: where a step could underflow the hope fails, and an overflow leaves NaN or inf.
template <int N>
struct HopefulDivisor {
  using V = Lanes<float, N>;
  V b, reciprocal;
  Hope& hope;

  NG_DEVICE HopefulDivisor(V b, Hope& hope) : b(b), hope(hope) {
    NG_UNROLL
    for (int i = 0; i < N; ++i) {
      const float rough = rough_reciprocal(b.lane[i]);
      reciprocal.lane[i] = fmaf(rough, fmaf(-b.lane[i], rough, 1), rough);
      hope.held &= fabsf(b.lane[i]) < 0x1p40f;
    }
  }

  NG_DEVICE V into(V a) const {
    constexpr uint32_t kLeast = (127 - 84) << 23;  // the bits of 2^-84
    V quotient;
    NG_UNROLL
    for (int i = 0; i < N; ++i) {
      const float x = a.lane[i], r = reciprocal.lane[i], first = x * r;
      quotient.lane[i] = numguard::with_sign(fmaf(r, fmaf(-b.lane[i], first, x), first), first);
      hope.held &= 2 * bit_cast<uint32_t>(x) - 1 >= 2 * kLeast - 1;  // a zero wraps around
    }
    return quotient;
  }
};

template <int N>
NG_DEVICE HopefulDivisor<N> divisor(Lanes<float, N> b, Hope& hope) {
  return {b, hope};
}

}  // namespace numguard::cuda
