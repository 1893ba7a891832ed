// The CPU back end: chooses an instruction set, and spreads each job over threads.
#pragma once

#include <string>
#include <vector>

#include "core/matrices.h"
#include "core/step.h"
#include "cpu/isa.h"

namespace numguard::cpu {

// What this CPU can run, slowest first. The last is the default.
std::vector<const Isa*> supported_isas();
const Isa& isa();
void use_isa(const std::string& name);

Counts run(const ElementwiseJob& job, int threads);
Counts run(const RowJob& job, int threads);
Counts run(const FixedJob& job, int threads);
Counts run(const SmallJob& job, int threads);
Counts run(const MatrixJob& job, int threads);
Counts run(const SampleJob& job, int threads);
Counts run(const ProjectJob& job, int threads);
Counts run(const FoldJob& job, int threads);
Counts run(const IndexJob& job, int threads);
Counts run(const CoordinateJob& job, int threads);

// The tensors that are not finite, in order. The squares of all are added to `squares`.
std::vector<Finding> scan(const TensorList& list, const ScanEffects& effects, int threads,
                          NormSum* squares = nullptr);
// Raises `sizes[place]` to the largest magnitude of each.
void measure(const TensorList& list, SizeBits* sizes, int threads);
NormSum total_norm(const TensorList& list, Order order, int threads);

std::vector<Finding> check_step(const TensorList& list, const CheckJob& job, int threads);
void settle(const SettleJob& job, const std::vector<BufferPair>& buffers);

// Call this on a result that is about to be written for the first time.
void prepare_fresh_memory(char* data, int64_t bytes);

}  // namespace numguard::cpu
