#include "cuda/intrinsics.h"

namespace numguard::cuda {

// Static, because a graph capture forbids allocating, and a replay must find it where it was.
__device__ Counter state[sizeof(State) / sizeof(Counter)];

namespace {

__global__ void probe() {}

__global__ void add_to_ledger(const Counter* counts, Counter* slot) {
  const int reason = thread_index();
  if (reason < kReasons && counts[reason]) atomic_add(slot + reason, counts[reason]);
}

NG_DEVICE void keep_fault(const DeferJob& job, const Counts& counts, Deferred& kept) {
  kept.note = job.note, kept.counts = counts, kept.bad_rows = 0;
  int64_t offset[kProbes];
  job.loop.locate(smaller(counts.first_position(), job.loop.count - 1), offset);
  NG_UNROLL
  for (int k = 0; k < kProbes; ++k) {
    const char* const address = job.data[k] + offset[k];
    kept.values[k] = !job.data[k]                     ? job.constant[k]
                     : job.stored[k] == DType::kInt64 ? at<int64_t>(address)
                     : job.stored[k] == DType::kInt32
                         ? at<int32_t>(address)
                         : bit_cast<int64_t>(load_float<double>(address, job.stored[k]));
  }
  NG_NO_UNROLL
  for (int64_t place = 0; place < job.row_count && kept.bad_rows < kDeferredRows; ++place) {
    const int64_t* const row = job.rows + 4 * place;
    if (row[kFinite])
      kept.rows[kept.bad_rows++] = {place, {row[0], row[1], row[2]}, kLastIndex - row[kFinite]};
  }
}

// Runs after the kernel that counted, when the first fault is known and its tensors still exist.
__global__ void __launch_bounds__(kWarp)
    defer_fault(const __grid_constant__ DeferJob job, Counts* sink, Deferred* kept) {
  if (thread_index() != 0) return;
  const Counts counts = *sink;
  if (counts.total() == 0) return;
  *sink = Counts();
  NG_UNROLL
  for (int reason = 0; reason < kReasons; ++reason) {
    if (job.slot && counts.of[reason]) atomic_add(job.slot + reason, Counter(counts.of[reason]));
  }
  if (compare_and_swap(&kept->is_kept, Counter{0}, Counter{1}) == 0) keep_fault(job, counts, *kept);
}

__global__ void flag_fault(const Deferred* kept, float* flag) {
  if (thread_index() == 0 && kept->is_kept) *flag = 1;
}

cudaStream_t stream_of(const Launch& launch) { return static_cast<cudaStream_t>(launch.stream); }

}  // namespace

void add_counts(const Counter* counts, const Launch& launch) {
  if (launch.counts) start("count", add_to_ledger, 1, kWarp, launch, counts, launch.counts);
}

void defer(const DeferJob& job, Deferred* kept, const Launch& launch) {
  start("defer", defer_fault, 1, kWarp, launch, job, reinterpret_cast<Counts*>(launch.counts),
        kept);
}

void flag_deferred(const Deferred* kept, float* flag, const Launch& launch) {
  start("flag", flag_fault, 1, kWarp, launch, kept, flag);
}

void use_device(int device) { check(cudaSetDevice(device), "to select the tensor's GPU"); }

State* prepare_device() {
  // Loading a module may allocate, and this may be the first call, inside a capture.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "to start");
  cudaFuncAttributes attributes;
  void* address = nullptr;
  cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  if (status == cudaSuccess) status = cudaGetSymbolAddress(&address, state);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "to load numguard's kernels");
  return static_cast<State*>(address);
}

bool is_capturing(const Launch& launch) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream_of(launch), &status), "to ask about a graph capture");
  return status != cudaStreamCaptureStatusNone;
}

void set_bytes(void* address, int value, int64_t bytes, const Launch& launch) {
  if (launch.log) launch.log->push_back("memset");
  check(cudaMemsetAsync(address, value, bytes, stream_of(launch)), "to clear memory");
}

void wait(const Launch& launch) {
  check(cudaStreamSynchronize(stream_of(launch)), "while waiting");
}

void read_back(void* to, const void* from, int64_t bytes, const Launch& launch) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_of(launch)),
        "to read a result");
  wait(launch);
}

}  // namespace numguard::cuda
