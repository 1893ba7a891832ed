#include "cuda/intrinsics.h"

namespace numguard::cuda {

// Static, because a graph capture forbids allocating, and a replay must find it where it was.
__device__ Counter ledger[kLedgerSlots * kReasons];

__global__ void probe() {}

__global__ void add_to_ledger(const Counter* counts, Counter* slot) {
  const int reason = thread_index();
  if (reason < kReasons && counts[reason]) atomic_add(slot + reason, counts[reason]);
}

void add_counts(const Counter* counts, const Launch& launch) {
  if (launch.counts) start(add_to_ledger, 1, kWarp, launch, counts, launch.counts);
}

void use_device(int device) { check(cudaSetDevice(device), "to select the tensor's GPU"); }

Counter* prepare_device() {
  // Loading a module may allocate, and this may be the first call, inside a capture.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "to start");
  cudaFuncAttributes attributes;
  void* address = nullptr;
  cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) status = cudaGetSymbolAddress(&address, ledger);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "to load numguard's kernels");
  return static_cast<Counter*>(address);
}

std::vector<Counter> read_ledger(const Counter* counters) {
  std::vector<Counter> copy(kLedgerSlots * kReasons);
  check(cudaMemcpy(copy.data(), counters, copy.size() * sizeof(Counter), cudaMemcpyDeviceToHost),
        "to read the ledger");
  return copy;
}

}  // namespace numguard::cuda
