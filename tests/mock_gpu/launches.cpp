// Puts numguard's kernels on the mock's streams, where the emulator runs them.
#include <cuda_runtime.h>

#include <stdexcept>

#include "runtime.h"

cudaError_t emulator::submit(const cudaLaunchConfig_t& config,
                             std::initializer_list<Argument> arguments, Thread thread) {
  size_t bytes = 0;
  for (const Argument& each : arguments) {
    if (const int status = mock_gpu::refuse_pageable(each.start, each.bytes))
      return cudaError_t(status);
    bytes += each.bytes;
  }
  const auto work = [=] {
    if (const char* const failure = run(config, bytes, thread)) throw std::runtime_error(failure);
  };
  return cudaError_t(mock_gpu::submit(config.stream, "numguard", work, true));
}

void* emulator::address_of(void* variable, size_t bytes) {
  return mock_gpu::variable(variable, bytes);
}
