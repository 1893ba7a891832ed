// The rule for sampling an image at one place of a grid. A lane is a place, and the back end walks
// the channels.
#pragma once

#include "core/elementwise.h"
#include "core/sample.h"

namespace numguard {

// In half images. Farther out, torch's pixel arithmetic can overflow and then index wildly. There
// a coordinate is clamped, or for reflection moved by whole periods.
constexpr double kFarthest = 0x1p24, kReflectionPeriod = 4;

NG_INLINE int truncated(float x) { return static_cast<int>(x); }
NG_INLINE int truncated(double x) { return static_cast<int>(x); }

template <class V>
NG_INLINE V clamped(V x, V low, V high) {
  return select(x > high, high, select(x < low, low, x));
}

// How coordinates map to the pixels of one axis.
template <class C>
struct Ruler {
  Padding padding;
  int stride;
  C size, low, span;  // -1 lies at `low`, and 1 at `low + span`
  C per_span;
};

// What the rule needs of a job, in the type of the arithmetic. An image has a depth of 1.
template <class C>
struct SampleOptions {
  Range<C> range;
  Ruler<C> rulers[3];

  NG_INLINE explicit SampleOptions(const SampleJob& job) : range(range_of<C>(job.dtype)) {
    for (int axis = 0; axis < 3; ++axis) {
      const int size = axis < job.dims ? job.size[axis] : 1;
      const C span = size - job.corners, low = job.corners ? 0 : -0.5;
      rulers[axis] = {job.padding, job.stride[axis], C(size), low, span, span > 0 ? 1 / span : 0};
    }
  }
};

// The pixels that one coordinate reads along its axis.
template <class V, int kTaps>
struct Axis {
  using C = Scalar<V>;
  V pixel[kTaps], weight[kTaps], slope[kTaps];
  Mask<V> inside[kTaps];

  // `rate` follows the derivative by the coordinate.
  template <bool kFused>
  NG_INLINE void place(const Ruler<C>& ruler, V coordinate, V rate) {
    const V scale(ruler.span / 2), low(ruler.low);
    V x = kFused ? multiply_add(coordinate + V(1), scale, low) : (coordinate + V(1)) * scale + low;
    rate = rate * scale;
    if constexpr (kTaps < 4) x = padded(ruler, x, rate);
    const V first = kTaps == 1 ? round_to_even(x) : round_down(x), t = x - first;
    NG_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      V unused(0);
      const V at = kTaps == 4 ? padded(ruler, first + V(C(i - 1)), unused)
                   : i        ? first + V(1)
                              : first;
      inside[i] = at >= V(0) && at < V(ruler.size), pixel[i] = keep_if(inside[i], at);
      if constexpr (kTaps == 1) {
        weight[i] = V(1);
      } else if constexpr (kTaps == 2) {
        weight[i] = i ? t : V(1) - t, slope[i] = i ? rate : -rate;
      } else {
        // Keys's cubic with a = -3/4.
        const V d = i < 2 ? t + V(C(1 - i)) : V(C(i - 1)) - t;
        const bool inner = i == 1 || i == 2;
        weight[i] = inner ? (V(1.25) * d - V(2.25)) * d * d + V(1)
                          : ((V(-0.75) * d + V(3.75)) * d - V(6)) * d + V(3);
        slope[i] = (inner ? (V(3.75) * d - V(4.5)) * d : (V(-2.25) * d + V(7.5)) * d - V(6)) *
                   (i < 2 ? rate : -rate);
      }
    }
  }

  NG_INLINE static V padded(const Ruler<C>& ruler, V x, V& rate) {
    if (ruler.padding == Padding::kZeros) return x;
    if (ruler.padding == Padding::kReflection) {
      const V low(ruler.low), span(ruler.span), distance = magnitude(x - low);
      // It may be one off at a mirror, where either side gives the same place.
      const V turns = round_down(distance * V(ruler.per_span));
      const V rest = multiply_add(-turns, span, distance);
      const Mask<V> even = round_down(turns * V(0.5)) * V(2) == turns;
      rate = select(x < low, -rate, rate);
      rate = select(even, rate, -rate), x = select(even, rest, span - rest) + low;
    }
    rate = keep_if(x > V(0) && x < V(ruler.size - 1), rate);
    return clamped(x, V(0), V(ruler.size - 1));
  }
};

// `pixels` is always what one channel holds at the offsets `pixel`, and 0 where not `inside`.
template <class V, class F>
struct Sample {
  using C = Scalar<V>;
  using Index = decltype(truncated(V()));
  static constexpr int kDims = F::kDims, kTaps = F::kTaps, kPixels = F::kPixels;
  Index pixel[kPixels];  // within the image, even where it is not `inside`
  Mask<V> inside[kPixels];
  V weight[kPixels];  // 0 where it is not
  V limit;            // of a genuine sample's magnitude: 0 where a coordinate is not finite
  Axis<V, kTaps> axes[kDims];

  // `kFused` says whether torch's kernel rounds the place in pixels once. At a tie, that decides
  // which pixel is the nearest.
  template <bool kFused>
  NG_INLINE void place(const SampleOptions<C>& options, V (&coordinates)[kDims]) {
    V rates[kDims];
    Mask<V> placed = !Mask<V>{};
    NG_UNROLL
    for (int axis = 0; axis < kDims; ++axis)
      placed = placed && magnitude(coordinates[axis]) <= V(kFarthest), rates[axis] = V(1);
    if (!NG_LIKELY(all(placed))) placed = tame(options, coordinates, rates);
    limit = keep_if(placed, V(options.range.limit));
    NG_UNROLL
    for (int axis = 0; axis < kDims; ++axis)
      axes[axis].template place<kFused>(options.rulers[axis], coordinates[axis], rates[axis]);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      pixel[k] = Index{}, inside[k] = placed, weight[k] = V(1);
      NG_UNROLL
      for (int axis = 0; axis < kDims; ++axis) {
        const int i = F::tap(k, axis);
        pixel[k] += truncated(axes[axis].pixel[i]) * options.rulers[axis].stride;
        inside[k] = inside[k] && axes[axis].inside[i], weight[k] = weight[k] * axes[axis].weight[i];
      }
      weight[k] = keep_if(inside[k], weight[k]);
    }
  }

  // Returns where the coordinates were finite.
  NG_INLINE static Mask<V> tame(const SampleOptions<C>& options, V (&coordinates)[kDims],
                                V (&rates)[kDims]) {
    Mask<V> placed = !Mask<V>{};
    NG_UNROLL
    for (int axis = 0; axis < kDims; ++axis) {
      V x = coordinates[axis];
      placed = placed && is_finite(x), x = keep_if(is_finite(x), x);
      if (options.rulers[axis].padding == Padding::kReflection) {
        const V whole_periods = V(kReflectionPeriod) * round_down(x * V(1 / kReflectionPeriod));
        x = select(magnitude(x) > V(kFarthest), x - whole_periods, x);
      }
      coordinates[axis] = clamped(x, V(-kFarthest), V(kFarthest));
      rates[axis] = keep_if(coordinates[axis] == x, V(1));
    }
    return placed;
  }

  NG_INLINE Outcome<V> interpolate(const V (&pixels)[kPixels]) const {
    V value(0);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k)
      value = kTaps == 1 ? pixels[k] : multiply_add(pixels[k], weight[k], value);
    return {value, magnitude(value) < limit};
  }

  // Counts what is not genuine, and returns the value to store.
  template <class Tally>
  NG_INLINE V repair(const Outcome<V>& outcome, const V (&pixels)[kPixels], Tally& tally) const {
    V probe(0);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) probe = multiply_add(pixels[k], V(0), probe);
    blame(!outcome.genuine, tally)
        .when(!(limit > V(0) && probe == V(0)), kNonfiniteInput)
        .otherwise(kOverflow);
    return keep_if(outcome.genuine, outcome.value);
  }
};

// The gradient of a place's coordinates, summed over channels.
//
// The slopes add up to 0, so pixels are measured from a central one, and a flat image gives exactly
// 0. They are halved first, so that their differences cannot overflow.
template <class V, class F>
struct GridGradient {
  static constexpr int kPixels = F::kPixels, kCentre = F::kTaps == 4 ? 5 : 0;
  V by_weight[kPixels];
  V probe;  // 0 while every incoming gradient is finite

  NG_INLINE void clear() {
    probe = V(0);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) by_weight[k] = V(0);
  }

  // Only for genuine samples.
  NG_INLINE void add(V g, const V (&pixels)[kPixels]) {
    const V centre = pixels[kCentre] * V(-0.5);
    probe = multiply_add(g, V(0), probe);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      if (k != kCentre)
        by_weight[k] = multiply_add(g, multiply_add(pixels[k], V(0.5), centre), by_weight[k]);
    }
  }

  // It has yet to be saturated.
  NG_INLINE V along(int axis, const Sample<V, F>& sample) const {
    V half(0);
    NG_UNROLL
    for (int k = 0; k < kPixels; ++k) {
      if (k == kCentre) continue;
      V term = by_weight[k];
      NG_UNROLL
      for (int other = 0; other < F::kDims; ++other) {
        const Axis<V, F::kTaps>& own = sample.axes[other];
        term = term * (other == axis ? own.slope : own.weight)[F::tap(k, other)];
      }
      half = half + term;
    }
    return half + half;
  }
};

// A pixel's gradient is a sum of incoming ones, with weights of at most 1. One below 2^64 is less
// than half a step of the largest number, so it cannot take the sum past that.
constexpr double kHugeGradient = 0x1p64;

template <class V>
NG_INLINE Mask<V> may_overflow_a_sum(V g) {
  return magnitude(g) >= V(kHugeGradient);
}

template <class C>
NG_INLINE C saturating_sum(C held, C term, bool& overflows) {
  const C sum = held + term, largest = range_of<C>(DType::kFloat64).largest;  // of C
  overflows = is_finite(held) && is_finite(term) && !is_finite(sum);
  return overflows ? with_sign(largest, sum) : sum;
}

}  // namespace numguard
