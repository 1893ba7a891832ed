// For a rule that corrects itself as it goes. In float32 a GPU has one instruction for each of
// these, which is good to two units in the last place and takes a subnormal number for 0.
#pragma once

#include "core/lanes.h"

namespace numguard {

template <class V>
NG_INLINE V rough_root(V x) {
  return square_root(x);
}

template <class V>
NG_INLINE V rough_quotient(V a, V b) {
  return a / b;
}

// To rounding, everywhere.
template <class V>
NG_INLINE V inverse_root(V x) {
  return V(1) / square_root(x);
}

#ifdef __CUDA_ARCH__
NG_INLINE float rough_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

NG_INLINE float rough_quotient(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

NG_INLINE float inverse_root(float x) {
  float y = x;
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(y));
  return multiply_add(0.5f * y, multiply_add(-x * y, y, 1.0f), y);  // a step of Newton's
}
#endif

}  // namespace numguard
