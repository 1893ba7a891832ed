// The rules for the L2 norm of a vector and for its direction.
//
// They see the vector through a `Row`, which has `sum(term)` and `write(value)` over its elements
// (both call back with an element and its incoming gradient) and `first_lane(mask)` for counting.
#pragma once

#include "core/lanes.h"
#include "core/loop.h"

namespace numguard {

enum NormOperand { kNormIn, kNormIncoming, kNormOut, kNormMask, kNormOperands };

struct NormJob {
  bool normalize, backward, gradient_wanted;
  DType dtype;
  Loop<kNormOperands> rows;
  int64_t length;
  char* data[kNormOperands];
  int64_t step[kNormOperands];  // between elements of a row; 0 for what has one number a row
};

// The length of `scale` times a vector, where `scale` keeps the squares in range.
template <class V>
struct Measure {
  V scale, length;
  Mask<V> finite, nonzero;
  bool plain;  // the scale is 1

  template <class Row>
  NG_INLINE explicit Measure(Row& row) : scale(1) {
    using C = Scalar<V>;
    constexpr bool kDouble = sizeof(C) == 8;
    const V tiny(C(kDouble ? 0x1p-900 : 0x1p-80));
    V squares = row.sum([](V x, V) NG_LAMBDA { return x * x; });
    const Mask<V> in_range = squares > tiny && is_finite(squares);
    plain = all(in_range);
    if (!NG_LIKELY(plain)) {
      const V grow(C(kDouble ? 0x1p600 : 0x1p100)), shrink(C(kDouble ? 0x1p-600 : 0x1p-90));
      const V factor = scale = select(in_range, V(1), select(squares <= tiny, grow, shrink));
      squares = row.sum([&](V x, V) NG_LAMBDA { return (x * factor) * (x * factor); });
    }
    length = square_root(squares);
    finite = is_finite(squares);
    nonzero = finite && squares > V(0);
  }

  NG_INLINE V direction(V x) const { return x * scale / length; }
};

// Writes what has one number an element. Returns the norm, and the mask of either op.
template <class V, class Row, class Tally>
NG_INLINE V apply_norm(const NormJob& job, Row& row, Mask<V>& genuine, Tally& tally) {
  const Range<Scalar<V>> range = range_of<Scalar<V>>(job.dtype);
  const Measure<V> measure(row);
  const V norm = NG_LIKELY(measure.plain) ? measure.length : measure.length / measure.scale;
  const Mask<V> fits = norm < V(range.limit);
  const Mask<V> smooth = job.normalize ? measure.nonzero : measure.nonzero && fits;
  genuine = job.normalize ? smooth : fits;
  if (job.backward) {
    V along(0), probe(0);
    if (job.normalize) {
      along = row.sum([&](V x, V g) NG_LAMBDA { return g * measure.direction(x); });
      if (!NG_LIKELY(all(is_finite(along))))
        probe = row.sum([](V, V g) NG_LAMBDA { return g * V(0); });
    }
    row.write(tally, [&](V x, V g) NG_LAMBDA {
      const V unit = measure.direction(x);
      const V gradient =
          job.normalize ? (g - unit * along) / measure.length * measure.scale : g * unit;
      return saturate(keep_if(smooth, gradient), is_finite(g) && probe == V(0), range, tally);
    });
    return norm;
  }
  if (!NG_LIKELY(all(smooth))) {
    blame(row.first_lane(job.gradient_wanted ? !smooth : !genuine), tally)
        .when(!measure.finite, kNonfiniteInput)
        .when(measure.nonzero, kOverflow)
        .when(job.normalize ? !smooth : Mask<V>{}, kZeroDenominator)
        .otherwise(kDomain);
  }
  if (job.normalize) {
    row.write(tally, [&](V x, V) NG_LAMBDA { return keep_if(smooth, measure.direction(x)); });
  }
  return select(fits, norm, keep_if(measure.finite, V(range.largest)));
}

}  // namespace numguard
