// The emulator's CUDA runtime: the host's memory is the GPU's, and all work runs at once.
#include <cuda_runtime.h>

namespace {
const char* last_failure;
}

cudaError_t emulator::submit(const cudaLaunchConfig_t& config,
                             std::initializer_list<Argument> arguments, Thread thread) {
  size_t bytes = 0;
  for (const Argument& each : arguments) bytes += each.bytes;
  last_failure = run(config, bytes, thread);
  return last_failure ? cudaErrorLaunchFailure : cudaSuccess;
}

void* emulator::address_of(void* variable, size_t) { return variable; }

const char* cudaGetErrorString(cudaError_t) { return last_failure; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)()) { return cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  ++emulator::meters.waits;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
