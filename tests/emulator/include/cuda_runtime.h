// A stand-in for CUDA's header, with just what csrc/cuda uses. Each thread is a fiber.
// It shows logic, indexing, barriers and alignment; not memory ordering or speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
struct uint4 {
  unsigned x, y, z, w;
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// These have the real runtime's values and sizes, since the mock GPU answers the same calls.
enum cudaError_t : int { cudaSuccess, cudaErrorLaunchFailure = 719 };
enum cudaMemcpyKind { cudaMemcpyDeviceToHost = 2 };
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed = 2 };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = void*;
struct cudaFuncAttributes {
  uint64_t room[32];
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

extern "C" {
const char* cudaGetErrorString(cudaError_t);
cudaError_t cudaGetLastError();
cudaError_t cudaSetDevice(int);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)());
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus*);
}

namespace emulator {
// One thread of a kernel, with its own copy of the arguments.
using Thread = std::function<void()>;
struct Argument {
  const void* start;
  size_t bytes;
};

// These two, and the calls above, come from emulator/runtime.cpp or from the mock GPU.
cudaError_t submit(const cudaLaunchConfig_t&, std::initializer_list<Argument>, Thread);
void* address_of(void* variable, size_t bytes);

// Runs every thread to its end. Returns what went wrong, or null.
const char* run(const cudaLaunchConfig_t&, size_t parameter_bytes, const Thread&);
bool block_barrier(bool flag);
bool warp_vote(bool flag);
uint64_t exchange(uint64_t value, int lane_mask);
// May switch to another thread, so that atomics land in any order.
void maybe_yield();
void fail(const char* why);

// What the tests read. Of waits it counts only those of the extension.
struct Meters {
  int64_t launches, waits, blocks, bytes, accesses, atomics, swaps, parameter_bytes;
};
extern Meters meters;

template <class T>
T* aligned(T* address) {
  meters.bytes += sizeof(T), ++meters.accesses;
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) fail("misaligned address");
  return address;
}

template <class T, class Update>
T atomic(T* address, Update update) {
  maybe_yield();
  ++meters.atomics;
  const T before = *aligned(address);
  *address = update(before);
  return before;
}
}  // namespace emulator

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  return emulator::submit(*config, {{&arguments, sizeof arguments}...},
                          [=] { kernel(arguments...); });
}

template <class T>
cudaError_t cudaGetSymbolAddress(void** address, T& symbol) {
  *address = emulator::address_of(&symbol, sizeof symbol);
  return cudaSuccess;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __all_sync(unsigned, int flag) { return !emulator::warp_vote(!flag); }
inline void __syncthreads() { emulator::block_barrier(false); }
inline int __syncthreads_or(int flag) { return emulator::block_barrier(flag); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane_mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __ballot_sync(unsigned lanes, int flag) {
  unsigned bits = unsigned{flag != 0} << threadIdx.x % 32;
  for (int distance = 16; distance > 0; distance /= 2)
    bits |= __shfl_xor_sync(lanes, bits, distance);
  return bits;
}

template <class T>
T __ldca(const T* address) {
  return *emulator::aligned(address);
}

template <class T>
T __ldcg(const T* address) {
  return __ldca(address);
}

template <class T>
void __stwb(T* address, T value) {
  *emulator::aligned(address) = value;
}

template <class T>
T atomicAdd(T* address, T value) {
  return emulator::atomic(address, [&](T held) { return held + value; });
}

template <class T>
T atomicMax(T* address, T value) {
  return emulator::atomic(address, [&](T held) { return held < value ? value : held; });
}

template <class T>
T atomicCAS(T* address, T expected, T desired) {
  ++emulator::meters.swaps;
  return emulator::atomic(address, [&](T held) { return held == expected ? desired : held; });
}
