// Element types, and conversion between how a number is stored and how it is computed.
#pragma once

#include "core/platform.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace numguard {

enum class DType : uint8_t {
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E5M2,
  kFloat8E4M3,
  kFloat8NoNegativeZero,  // e4m3fnuz and e5m2fnuz
  kFloat8E8M0,
  kInt64,
  kInt32,
  kInt16,
  kInt8,
  kUInt8,
  kBool,
  kOtherInteger,  // can be copied, but not computed with
};

NG_INLINE bool is_arithmetic_float(DType dtype) { return dtype <= DType::kBFloat16; }
NG_INLINE bool is_float(DType dtype) { return dtype <= DType::kFloat8E8M0; }
NG_INLINE int float_size(DType dtype) {
  return dtype == DType::kFloat64    ? 8
         : dtype == DType::kFloat32  ? 4
         : dtype <= DType::kBFloat16 ? 2
                                     : 1;
}

NG_INLINE int number_size(DType dtype) {
  return dtype == DType::kInt64 ? 8 : dtype == DType::kInt32 ? 4 : float_size(dtype);
}

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
NG_INLINE T widen(T value) {
  return value;
}

NG_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

NG_INLINE float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t shifted = uint32_t{value.bits & 0x7fffu} << 13;
  // The product moves the exponent to float's bias, and normalises a subnormal.
  const uint32_t finite = bit_cast<uint32_t>(bit_cast<float>(shifted) * 0x1p112f);
  const uint32_t size = shifted >= 0x0f800000u ? shifted | 0x7f800000u : finite;
  return bit_cast<float>(size | uint32_t{value.bits & 0x8000u} << 16);
#endif
}

// The type in which a stored type is computed.
template <class T>
using Widened = decltype(widen(T{}));

// Rounds to nearest, ties to even.
template <class T>
NG_INLINE T narrow(Widened<T> value) {
  return value;
}

template <>
NG_INLINE BFloat16 narrow<BFloat16>(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {
      static_cast<uint16_t>(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
#endif
}

template <>
NG_INLINE Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value), size = bits & 0x7fffffffu;
  // Next to 0.5 a float's last place is a half's subnormal step, so the sum does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000u;
  const uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const uint32_t finite = size < (113u << 23) ? subnormal : smaller(normal, 0x7c00u);
  return {static_cast<uint16_t>((size > 0x7f800000u ? 0x7e00u : finite) | (bits >> 16 & 0x8000u))};
#endif
}

template <class T>
NG_INLINE T& at(char* address) {
  return *reinterpret_cast<T*>(address);
}

template <class T>
NG_INLINE const T& at(const char* address) {
  return *reinterpret_cast<const T*>(address);
}

// Calls `body` with a value of the storage type of a float64, float32, float16 or bfloat16.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
NG_INLINE auto with_float_type(DType dtype, Body&& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat64) return body(double{});
  if (dtype == DType::kFloat16) return body(Half{});
  return body(BFloat16{});
}

template <class C>
NG_INLINE C load_float(const char* address, DType dtype) {
  return with_float_type(dtype, [&](auto stored) NG_LAMBDA {
    return static_cast<C>(widen(at<decltype(stored)>(address)));
  });
}

template <class C>
NG_INLINE void store_number(char* address, DType dtype, C value) {
  if (dtype == DType::kBool) {
    at<bool>(address) = value != 0;
  } else if (dtype == DType::kInt64) {
    at<int64_t>(address) = static_cast<int64_t>(value);
  } else {
    with_float_type(dtype, [&](auto stored) NG_LAMBDA {
      using T = decltype(stored);
      at<T>(address) = narrow<T>(static_cast<Widened<T>>(value));
    });
  }
}

// The range of a result's dtype, in the type `C` that computes it.
template <class C>
struct Range {
  C limit;    // the least magnitude that is stored as an infinity
  C largest;  // the largest finite value
  // What a gradient saturates at. For float16 it is infinite: a loss scaler must see the overflow.
  C largest_gradient;
};

template <class C>
NG_INLINE Range<C> range_of(DType dtype) {
  const C infinity = static_cast<C>(kInfinity);
  if (dtype == DType::kFloat16) return {C(65520), C(65504), infinity};
  if (dtype == DType::kBFloat16) return {C(0x1.ffp127), C(0x1.fep127), C(0x1.fep127)};
  const bool is_double = sizeof(C) == 8 && dtype == DType::kFloat64;
  const C largest = static_cast<C>(is_double ? 0x1.fffffffffffffp1023 : 0x1.fffffep127);
  return {infinity, largest, largest};
}

}  // namespace numguard
