// What lets one source compile for the host, for each CPU instruction set and for the GPU.
#pragma once

#include <cstdint>
#include <cstring>

// Note [Always inline]
// The CPU loops are compiled once per instruction set. If the linker kept an out-of-line AVX-512
// copy of a shared function, older CPUs would run it. So whatever those loops call is always
// inlined or lives in the instruction set's own namespace, and they use no std:: functions.
#ifdef __CUDACC__
#define NG_INLINE __host__ __device__ __forceinline__
#define NG_UNROLL _Pragma("unroll")
#define NG_NO_UNROLL _Pragma("unroll 1")
#else
#define NG_INLINE inline __attribute__((always_inline))
#define NG_UNROLL _Pragma("GCC unroll 40")
#define NG_NO_UNROLL
#endif
#define NG_LAMBDA __attribute__((always_inline))
#define NG_LIKELY(condition) __builtin_expect(static_cast<bool>(condition), 1)

namespace numguard {

constexpr double kInfinity = __builtin_huge_val();

template <class To, class From>
NG_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T>
NG_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NG_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

NG_INLINE uint64_t multiply_high(uint64_t a, uint64_t b) {
#ifdef __CUDA_ARCH__
  return __umul64hi(a, b);
#else
  return static_cast<uint64_t>(static_cast<unsigned __int128>(a) * b >> 64);
#endif
}

NG_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace numguard
