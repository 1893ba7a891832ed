// The CUDA back end. It sees pointers and a stream, allocates nothing, and waits only where a
// function's name says so.
#pragma once

#include <vector>

#include "core/camera.h"
#include "core/coordinates.h"
#include "core/elementwise.h"
#include "core/fixed.h"
#include "core/index.h"
#include "core/matrices.h"
#include "core/sample.h"
#include "core/small/job.h"
#include "core/step.h"

namespace numguard::cuda {

using Counter = unsigned long long;

struct Launch {
  void* stream;
  Counter* counts;                // a Counts to add to, or null
  std::vector<const char*>* log;  // gets the name of each kernel, if it is set
};

// As many values as describe a fault: each index and its size, and the rule for them.
constexpr int kProbes = 2 * kMaxIndices + 3;
static_assert(kProbes > kMaxCoordinateWidth);
constexpr int kDeferredRows = 4096;

// What the host needs to word a deferred fault. It travels with the launch, and so with a graph.
struct Note {
  int64_t op, slot, ticket, values, float_bits, ndim, shape[16];
};

struct Deferred {
  Counter is_kept;
  Note note;
  Counts counts;
  int64_t values[kProbes], bad_rows;
  Finding rows[kDeferredRows];
};

struct DeferJob {
  Note note;
  Loop<kProbes> loop;
  const char* data[kProbes];
  DType stored[kProbes];
  int64_t constant[kProbes];
  const int64_t* rows;  // of a scan
  int64_t row_count;
  Counter* slot;  // of the ledger, or null
};

// A call that waits has a sink to itself. Calls that defer take theirs in turn. Each is left clear.
constexpr int kSinks = 1024;

// What each GPU holds for the life of the process.
struct State {
  Counts ledger[kLedgerSlots], waiting[kSinks], deferring[kSinks];
  Deferred deferred;
};

// Makes `device` current for this thread. It is never switched back, which would leave a context
// on GPU 0: the caller has had torch select the same device, and has torch restore it.
void use_device(int device);
// Throws unless this build and the driver can run kernels on the current device.
State* prepare_device();
bool is_capturing(const Launch& launch);
void set_bytes(void* address, int value, int64_t bytes, const Launch& launch);
void wait(const Launch& launch);
void read_back(void* to, const void* from, int64_t bytes, const Launch& launch);

// Adds kReasons counts that plain torch ops made, so that a graph's replay counts them too.
void add_counts(const Counter* counts, const Launch& launch);
// Moves the launch's counts to the ledger, and keeps its first fault unless one is kept already.
void defer(const DeferJob& job, Deferred* kept, const Launch& launch);
void flag_deferred(const Deferred* kept, float* flag, const Launch& launch);

// Whether the kernel can add up the gradient that `job.summed` names.
bool can_sum(const ElementwiseJob& job);
void run(const ElementwiseJob& job, const Launch& launch);
void run(const FixedJob& job, const Launch& launch);
void run(const SmallJob& job, const Launch& launch);
void run(const FoldJob& job, const Launch& launch);
void run(const CoordinateJob& job, const Launch& launch);

// The sums of these two land in any order. Everything else here repeats bit for bit, but for
// duplicate assignments.
bool can_run(const IndexJob& job);
void run(const IndexJob& job, const Launch& launch);
void run(const SampleJob& job, const Launch& launch);

int64_t scratch_bytes(const RowJob& job);
void run(const RowJob& job, char* scratch, const Launch& launch);
int64_t scratch_bytes(const MatrixJob& job);
void run(const MatrixJob& job, char* scratch, const Launch& launch);
int64_t scratch_bytes(const ProjectJob& job);
void run(const ProjectJob& job, char* scratch, const Launch& launch);

void scan(const TensorList& list, const ScanEffects& effects, const Launch& launch);
// Raises `sizes[place]` to the largest magnitude of each.
void measure(const TensorList& list, SizeBits* sizes, const Launch& launch);

// Scratch for a total norm. The first number is then the factor that clips.
constexpr int kNormBlocks = 2048;
constexpr int64_t kNormScratchBytes = kNormBlocks * sizeof(NormSum);
void total_norm(const TensorList& list, Order order, const Clipping& clipping, char* scratch,
                const Launch& launch);

// For each place of a step's list, a row of findings and a Contents, both zeroed. If the job
// measures the norm, also room for the sums of each tile.
struct StepMemory {
  int64_t* rows;
  Contents* contents;
  StepSums* sums;
};
int64_t count_tiles(const TensorList& list);
void check_step(const TensorList& list, const CheckJob& job, const StepMemory& memory,
                const Deferred* kept, const Launch& launch);
void settle(const SettleJob& job, const std::vector<BufferPair>& buffers, const Launch& launch);

}  // namespace numguard::cuda
