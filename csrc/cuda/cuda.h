// The CUDA back end. It sees pointers and a stream, allocates nothing and never waits.
#pragma once

#include <vector>

#include "core/coordinates.h"
#include "core/elementwise.h"
#include "core/index.h"
#include "core/norm.h"
#include "core/project.h"
#include "core/scan.h"

namespace numguard::cuda {

using Counter = unsigned long long;

struct Launch {
  void* stream;
  Counter* counts;  // kReasons counters to add to, or null
};

// Makes `device` current for this thread. It is never switched back, which would leave a context
// on GPU 0: the caller's torch guard has selected the same device, and restores it.
void use_device(int device);
// Throws unless this build and the driver can run kernels on the current device.
Counter* prepare_device();
std::vector<Counter> read_ledger(const Counter* ledger);
// Adds kReasons counts that plain torch ops made, so that a graph's replay counts them too.
void add_counts(const Counter* counts, const Launch& launch);

void run(const ElementwiseJob& job, const Launch& launch);
void run(const NormJob& job, const Launch& launch);
void run(const FoldJob& job, const Launch& launch);
void run(const CoordinateJob& job, const Launch& launch);

// Sums land in any order. Everything else here repeats bit for bit, but for duplicate assignments.
bool can_run(const IndexJob& job);
void run(const IndexJob& job, const Launch& launch);

// How many doubles of scratch the cameras' gradients need.
int64_t project_scratch(int64_t cameras, int64_t points);
void run(const ProjectJob& job, double* scratch, const Launch& launch);

void scan(const TensorList& list, const ScanEffects& effects, const Launch& launch);

constexpr int kNormBlocks = 1024;
// `scratch` is kNormBlocks zeroed sums.
void total_norm(const TensorList& list, Order order, double* norm, NormSum* scratch,
                const Launch& launch);

}  // namespace numguard::cuda
