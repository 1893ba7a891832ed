// The serial loops that are compiled once for each instruction set. Each does one range of a job.
#pragma once

#include "core/camera.h"
#include "core/coordinates.h"
#include "core/elementwise.h"
#include "core/fixed.h"
#include "core/index.h"
#include "core/sample.h"
#include "core/scan.h"
#include "core/small/job.h"

namespace numguard::cpu {

struct Span {
  int64_t begin, end;
};

struct Isa {
  const char* name;
  int lanes;  // of float32
  void (*elementwise)(const ElementwiseJob&, Span, Counts&);
  void (*scan)(const ScanTensor&, const ScanLoop*, const ScanEffects&, Span, Finding&);
  SizeBits (*measure)(const ScanTensor&, const ScanLoop*, Span);
  void (*total_norm)(const ScanTensor&, const ScanLoop*, Order, Span, NormSum&);
  void (*rows)(const RowJob&, Span rows, Counts&);
  void (*fixed)(const FixedJob&, Span rows, Counts&);
  void (*small_matrices)(const SmallJob&, Span items, Counts&);
  // Some points of one camera. Backward adds the camera's gradient to `sums`.
  void (*project_points)(const ProjectJob&, int64_t camera, Span points, double* sums, Counts&);
  // All points of some cameras, one camera to a lane. Backward stores their gradients.
  void (*project_cameras)(const ProjectJob&, Span cameras, Counts&);
  // Moves only the rows whose table offset is in `owned`.
  void (*index)(const IndexJob&, Span, Span owned, Counts&);
  void (*coordinates)(const CoordinateJob&, Span, Counts&);
  // The grid's gradient needs all channels at once.
  void (*sample)(const SampleJob&, Span places, Span channels, Counts&);
};

}  // namespace numguard::cpu
