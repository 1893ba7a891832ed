// Apart from rows.cu, so that only these are compiled again for GPUs that can round to bfloat16.
#include "cuda/row_launch.h"

namespace numguard::cuda {

void launch_bfloat16_rows(const RowJob& job, char* scratch, const Launch& launch) {
  launch_rows<BFloat16>(job, scratch, launch);
}

}  // namespace numguard::cuda
