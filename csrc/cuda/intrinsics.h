// Every CUDA intrinsic that the kernels use, and the one way that they are launched.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/cuda.h"

#define NG_DEVICE __device__ __forceinline__
#define NG_SHARED_CODE __device__ __attribute__((noinline))

namespace numguard::cuda {

constexpr int kWarp = 32;
constexpr int kThreads = 256;

NG_DEVICE int thread_index() { return threadIdx.x; }
NG_DEVICE int block_size() { return blockDim.x; }
NG_DEVICE int64_t block_index() { return blockIdx.x; }
NG_DEVICE int64_t grid_size() { return gridDim.x; }

NG_DEVICE void barrier() { __syncthreads(); }
NG_DEVICE bool barrier_any(bool flag) { return __syncthreads_or(flag); }

NG_DEVICE bool all_in_warp(bool flag) { return __all_sync(0xffffffffu, flag); }
NG_DEVICE int count_in_warp(bool flag) { return __popc(__ballot_sync(0xffffffffu, flag)); }

NG_DEVICE int count_bits(unsigned bits) { return __popc(bits); }
NG_DEVICE int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }

// Each is one instruction of the hardware, and good to a few units in the last place.
NG_DEVICE float rough_reciprocal(float x) {
#ifdef __CUDACC__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}

NG_DEVICE float rough_log2(float x) {
#ifdef __CUDACC__
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return log2f(fabsf(x) < 0x1p-126f ? 0 : x);
#endif
}

NG_DEVICE float rough_exp2(float x) {
#ifdef __CUDACC__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

NG_DEVICE float rough_exponential(float x) { return rough_exp2(x * static_cast<float>(M_LOG2E)); }

// Has an address or an index computed here and once. The compiler would repeat the work under the
// condition of each access, to save a register.
template <class T>
NG_DEVICE T computed_once(T value) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

// The same for an address in shared memory, which has 32 bits.
template <class T>
NG_DEVICE T* computed_once_in_shared(T* address) {
#ifdef __CUDACC__
  const unsigned place = __cvta_generic_to_shared(address);
  return static_cast<T*>(__cvta_shared_to_generic(computed_once(place)));
#else
  return address;
#endif
}

// Keeps the compiler from taking the sum behind an address apart, and redoing it for each access.
NG_DEVICE char* opaque(char* address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

template <class T>
NG_DEVICE T exchange_in_warp(T value, int lane_mask) {
  return __shfl_xor_sync(0xffffffffu, value, lane_mask);
}

template <class T>
NG_DEVICE void atomic_add(T* address, T value) {
  atomicAdd(address, value);
}

NG_DEVICE void atomic_max(Counter* address, Counter value) { atomicMax(address, value); }

template <class Bits>
NG_DEVICE Bits compare_and_swap(Bits* address, Bits expected, Bits desired) {
  return atomicCAS(address, expected, desired);
}

// What one instruction loads or stores: up to 16 bytes, aligned to their size.
template <class T, int kCount = 16 / sizeof(T)>
struct alignas(sizeof(T) * kCount) Packet {
  static constexpr int kSize = kCount;
  T item[kCount];
};

// The compiler splits a copy of a struct at will, but keeps a copy of these whole.
template <int kBytes>
struct Word;
template <>
struct Word<1> {
  using Type = unsigned char;
};
template <>
struct Word<2> {
  using Type = unsigned short;
};
template <>
struct Word<4> {
  using Type = unsigned;
};
template <>
struct Word<8> {
  using Type = unsigned long long;
};
template <>
struct Word<16> {
  using Type = uint4;
};

template <class P>
NG_DEVICE P load(const char* address) {
  using W = typename Word<sizeof(P)>::Type;
  return bit_cast<P>(__ldca(reinterpret_cast<const W*>(address)));
}

// Past this multiprocessor's cache, for what other blocks are changing.
template <class Bits>
NG_DEVICE Bits load_latest(const char* address) {
  return __ldcg(reinterpret_cast<const Bits*>(address));
}

template <class P>
NG_DEVICE void store(char* address, const P& packet) {
  using W = typename Word<sizeof(P)>::Type;
  __stwb(reinterpret_cast<W*>(address), bit_cast<W>(packet));
}

template <class T>
NG_DEVICE Packet<T, 2> narrow_pair(Widened<T> low, Widened<T> high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    unsigned bits;
    if constexpr (std::is_same_v<T, Half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bit_cast<Packet<T, 2>>(bits);
  }
#endif
  return {{narrow<T>(low), narrow<T>(high)}};
}

NG_INLINE bool is_aligned(const void* address, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1)) == 0;
}

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA failed ") + doing + ": " + cudaGetErrorString(status));
}

template <class... Parameters, class... Arguments>
void start(const char* name, void (*kernel)(Parameters...), int64_t blocks, int threads,
           const Launch& launch, const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("too many elements for one CUDA launch");
  if (launch.log) launch.log->push_back(name);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(launch.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "to launch a numguard kernel");
}

}  // namespace numguard::cuda
