// The rule for sampling an image at one place of a grid, through all its channels.
#pragma once

#include "core/lanes.h"
#include "core/loop.h"

namespace numguard {

// In torch's order.
enum class Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum class Padding : uint8_t { kZeros, kBorder, kReflection };

// In half images. Farther out, torch's pixel arithmetic can overflow and then index wildly. There
// a coordinate is clamped, or for reflection moved by whole periods.
constexpr double kFarthest = 0x1p24, kReflectionPeriod = 4;

// Forward writes the values, which are contiguous. Backward reads their gradient in their place.
// The image's gradient is a sum, so it has the type of the arithmetic.
enum SampleOperand { kGrid, kValues, kImage, kByImage, kSampleOperands };

struct SampleJob {
  bool backward, corners;
  bool repairs_only;  // the values are there already, and only the bad ones are to be replaced
  Interpolation interpolation;
  Padding padding;
  DType dtype;
  int dims, channels;
  Loop<kSampleOperands> places;  // of the whole batch, in row-major order
  char* data[kSampleOperands];
  int64_t step[kSampleOperands];  // between channels, or between a place's coordinates
  int size[3], stride[3];         // x first, and of the image. Its gradient is laid out alike
  bool* mask;
  char* by_grid;
};

// The pixels that one coordinate reads along its axis.
template <class C, int kTaps>
struct Axis {
  int pixel[kTaps];  // negative outside the image
  C weight[kTaps], slope[kTaps];

  NG_INLINE void place(const SampleJob& job, int size, C coordinate) {
    if (job.padding == Padding::kReflection && magnitude(coordinate) > C(kFarthest))
      coordinate -= C(kReflectionPeriod) * round_down(coordinate / C(kReflectionPeriod));
    const C tame = smaller(larger(coordinate, C(-kFarthest)), C(kFarthest));
    C rate = keep_if(tame == coordinate, C(job.corners ? size - 1 : size) / 2);
    C x = job.corners ? (tame + 1) / 2 * C(size - 1) : multiply_add(tame + 1, C(size), C(-1)) / 2;
    if constexpr (kTaps < 4) x = padded(job, size, x, rate);
    const C first = kTaps == 1 ? round_to_even(x) : round_down(x), t = x - first;
    NG_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      C unused = 0;
      const C at = kTaps == 4 ? padded(job, size, first + C(i - 1), unused) : first + C(i);
      pixel[i] = at >= 0 && at < C(size) ? smaller(static_cast<int>(at), size - 1) : -1;
      const C distance = kTaps == 4 ? (i < 2 ? t + C(1 - i) : C(i - 1) - t) : t;
      if constexpr (kTaps == 1) {
        weight[i] = 1, slope[i] = 0;
      } else if constexpr (kTaps == 2) {
        weight[i] = i ? t : 1 - t, slope[i] = i ? rate : -rate;
      } else {
        // Keys's cubic with a = -3/4.
        const C d = distance;
        const bool inner = i == 1 || i == 2;
        weight[i] = inner ? (C(1.25) * d - C(2.25)) * d * d + 1
                          : ((C(-0.75) * d + C(3.75)) * d - 6) * d + 3;
        slope[i] = (inner ? (C(3.75) * d - C(4.5)) * d : (C(-2.25) * d + C(7.5)) * d - 6) *
                   (i < 2 ? rate : -rate);
      }
    }
  }

  // `rate` follows the derivative.
  NG_INLINE static C padded(const SampleJob& job, int size, C x, C& rate) {
    if (job.padding == Padding::kZeros) return x;
    if (job.padding == Padding::kReflection && size > 1) {
      const C low = job.corners ? 0 : C(-0.5), span = C(job.corners ? size - 1 : size);
      const C distance = magnitude(x - low), turns = round_down(distance / span);
      const C rest = multiply_add(-turns, span, distance);
      const bool odd = round_down(turns / 2) * 2 != turns;
      rate = odd != (x < low) ? -rate : rate;
      x = (odd ? span - rest : rest) + low;
    }
    rate = keep_if(x > 0 && x < C(size - 1), rate);
    return smaller(larger(x, C(0)), C(size - 1));
  }
};

// `Memory` has `read<T>(address)`, `write<T>(address, value)` and, for sums that other threads
// may share, `add<T>(address, value)` and `update<T>(address, function)`.
template <class T, int kDims, int kTaps, class Memory>
struct Sample {
  using C = Widened<T>;
  static constexpr int kPlane = kTaps * kTaps, kPixels = kDims == 2 ? kPlane : kPlane * kTaps;
  // So many channels are read before any is stored, to keep their loads in flight together.
  static constexpr int kBatch = kPixels <= 4 ? 4 : 1;
  const SampleJob& job;
  int64_t offset[kSampleOperands];
  Axis<C, kTaps> axes[kDims];
  int pixel[kPixels];  // in bytes; negative outside the image
  C weight[kPixels];
  bool placed = true;

  NG_INLINE static constexpr int tap(int k, int axis) {
    return (axis == 0 ? k : axis == 1 ? k / kTaps : k / kPlane) % kTaps;
  }

  NG_INLINE Sample(const SampleJob& job, int64_t place) : job(job) {
    job.places.locate(place, offset);
    NG_UNROLL
    for (int axis = 0; axis < kDims; ++axis) {
      const C coordinate = read(address(kGrid, axis));
      placed &= is_finite(coordinate);
      axes[axis].place(job, job.size[axis], keep_if(is_finite(coordinate), coordinate));
    }
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      int bytes = 0, signs = 0;
      weight[k] = 1;
      NG_UNROLL
      for (int axis = 0; axis < kDims; ++axis) {
        const int at = axes[axis].pixel[tap(k, axis)];
        bytes += at * job.stride[axis], signs |= at;
        weight[k] *= axes[axis].weight[tap(k, axis)];
      }
      pixel[k] = signs < 0 ? -1 : bytes;
    }
  }

  NG_INLINE static C read(const char* address) { return widen(Memory::template read<T>(address)); }
  NG_INLINE char* address(int k, int64_t i) const {
    return job.data[k] + offset[k] + i * job.step[k];
  }

  NG_INLINE C interpolate(int channel, C (&pixels)[kPixels]) const {
    const char* const image = address(kImage, channel);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) pixels[k] = pixel[k] < 0 ? 0 : read(image + pixel[k]);
    C value = pixels[0] * weight[0];
    NG_UNROLL
    for (int k = 1; k < kPixels; ++k) value = multiply_add(pixels[k], weight[k], value);
    return value;
  }

  template <class Tally>
  NG_INLINE void forward(Tally& tally) const {
    const C limit = range_of<C>(job.dtype).limit;
    NG_NO_UNROLL
    for (int first = 0; first < job.channels; first += kBatch) {
      C pixels[kBatch][kPixels], values[kBatch];
      NG_UNROLL
      for (int i = 0; i < kBatch; ++i)
        values[i] = interpolate(smaller(first + i, job.channels - 1), pixels[i]);
      NG_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= job.channels) break;
        char* const to = address(kValues, first + i);
        if (Memory::kOnHost && job.repairs_only) values[i] = read(to);
        const bool genuine = placed && magnitude(values[i]) < limit;
        const int64_t position = static_cast<uint64_t>(to - job.data[kValues]) / sizeof(T);
        if (!NG_LIKELY(genuine)) {
          bool finite = placed;
          NG_UNROLL
          for (int k = 0; k < kPixels; ++k) finite &= is_finite(pixels[i][k]);
          tally.position = position, values[i] = 0;
          blame(true, tally).when(!finite, kNonfiniteInput).otherwise(kOverflow);
        }
        Memory::write(to, narrow<T>(values[i]));
        if (job.mask) Memory::write(reinterpret_cast<char*>(job.mask + position), genuine);
      }
    }
  }

  template <class Tally>
  NG_INLINE void backward(int64_t place, Tally& tally) const {
    const Range<C> range = range_of<C>(job.dtype);
    C by_weight[kPixels] = {}, probe = 0;
    NG_NO_UNROLL
    for (int channel = 0; placed && channel < job.channels; ++channel) {
      C pixels[kPixels];
      const C g = read(address(kValues, channel));
      if (!(magnitude(interpolate(channel, pixels)) < range.limit)) continue;
      probe = multiply_add(g, C(0), probe);
      NG_UNROLL
      for (int k = 0; k < kPixels; ++k) by_weight[k] = multiply_add(g, pixels[k], by_weight[k]);
      if (job.data[kByImage]) spread(address(kByImage, channel), g, tally);
    }
    NG_UNROLL
    for (int axis = 0; axis < kDims; ++axis) {
      if (!job.by_grid) break;
      C gradient = 0;
      NG_UNROLL
      for (int k = 0; kTaps > 1 && k < kPixels; ++k) {
        C term = by_weight[k];
        NG_UNROLL
        for (int other = 0; other < kDims; ++other)
          term *= (other == axis ? axes[other].slope : axes[other].weight)[tap(k, other)];
        gradient += term;
      }
      Memory::write(job.by_grid + (place * kDims + axis) * sizeof(T),
                    narrow<T>(saturate(gradient, probe == 0, range, tally)));
    }
  }

  // A term below 2^64 is less than half a step of the largest number, so it cannot take a sum past
  // it. Only larger ones need a sum that saturates.
  template <class Tally>
  NG_INLINE void spread(char* by_image, C g, Tally& tally) const {
    const bool plain = magnitude(g) < C(0x1p64) || !is_finite(g);
    const auto sum_of = [&](int k)
                            NG_LAMBDA { return by_image + pixel[k] * (sizeof(C) / sizeof(T)); };
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      if (plain && pixel[k] >= 0) Memory::add(sum_of(k), g * weight[k]);
    }
    if (NG_LIKELY(plain)) return;
    const C largest = range_of<C>(DType::kFloat64).largest;  // of C
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      if (pixel[k] < 0) continue;
      bool overflows = false;
      Memory::template update<C>(sum_of(k), [&](C held) NG_LAMBDA {
        const C sum = held + g * weight[k];
        overflows = is_finite(held) && !is_finite(sum);
        return overflows ? with_sign(largest, sum) : sum;
      });
      tally.add(kSaturatedGradient, overflows);
    }
  }
};

template <int kDimsValue, int kTapsValue>
struct Footprint {
  static constexpr int kDims = kDimsValue, kTaps = kTapsValue;
};

// Calls `body(stored, footprint)`.
template <class Body>
inline __attribute__((always_inline)) void with_footprint(const SampleJob& job, Body&& body) {
  with_float_type(job.dtype, [&](auto stored) NG_LAMBDA {
    if (job.interpolation == Interpolation::kCubic) return body(stored, Footprint<2, 4>{});
    if (job.interpolation == Interpolation::kNearest)
      return job.dims == 2 ? body(stored, Footprint<2, 1>{}) : body(stored, Footprint<3, 1>{});
    job.dims == 2 ? body(stored, Footprint<2, 2>{}) : body(stored, Footprint<3, 2>{});
  });
}

}  // namespace numguard
