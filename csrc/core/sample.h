// What describes a call that samples images at the places of a grid.
#pragma once

#include "core/dtype.h"
#include "core/loop.h"

namespace numguard {

// In torch's order.
enum class Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum class Padding : uint8_t { kZeros, kBorder, kReflection };

// Forward writes the values, which are contiguous. Backward reads their gradient in their place.
// The image's gradient is a sum, so it has the type of the arithmetic.
enum SampleOperand { kGrid, kValues, kImage, kByImage, kSampleOperands };

struct SampleJob {
  bool backward, corners;
  Interpolation interpolation;
  Padding padding;
  DType dtype;
  int dims, channels;
  int64_t images, grid_width;
  Loop<kSampleOperands> places;  // of the whole batch, in row-major order
  char* data[kSampleOperands];
  int64_t step[kSampleOperands];  // between channels, or between a place's coordinates
  int size[3], stride[3];         // x first, in pixels of the image. Its gradient is laid out alike
  bool* mask;
  char* by_grid;
};

template <int kDimsValue, int kTapsValue>
struct Footprint {
  static constexpr int kDims = kDimsValue, kTaps = kTapsValue;
  static constexpr int kPlane = kTaps * kTaps, kPixels = kDims == 2 ? kPlane : kPlane * kTaps;

  // Where pixel `k` lies along an axis. Neighbours along x follow one another.
  NG_INLINE static constexpr int tap(int k, int axis) {
    return (axis == 0 ? k : axis == 1 ? k / kTaps : k / kPlane) % kTaps;
  }
};

template <class Body>
inline __attribute__((always_inline)) void with_footprint(const SampleJob& job, Body&& body) {
  if (job.interpolation == Interpolation::kCubic) return body(Footprint<2, 4>{});
  if (job.interpolation == Interpolation::kNearest)
    return job.dims == 2 ? body(Footprint<2, 1>{}) : body(Footprint<3, 1>{});
  job.dims == 2 ? body(Footprint<2, 2>{}) : body(Footprint<3, 2>{});
}

}  // namespace numguard
