// The kernels along one dimension.
#include "cuda/row_launch.h"

namespace numguard::cuda {

int64_t scratch_bytes(const RowJob& job) {
  const Streaming plan = stream_rows(job);
  return plan.splits.size > 1 ? plan.parts_bytes() + plan.blocks : 0;
}

void run(const RowJob& job, char* scratch, const Launch& launch) {
  if (job.dtype == DType::kFloat32) return launch_rows<float>(job, scratch, launch);
  if (job.dtype == DType::kFloat64) return launch_rows<double>(job, scratch, launch);
  if (job.dtype == DType::kFloat16) return launch_rows<Half>(job, scratch, launch);
  launch_bfloat16_rows(job, scratch, launch);
}

}  // namespace numguard::cuda
