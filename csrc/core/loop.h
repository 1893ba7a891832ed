// An iteration space shared by several strided operands.
#pragma once

#include "core/platform.h"

namespace numguard {

constexpr int kMaxLoopDims = 8;

// A size that divides by multiplying: a 64-bit division costs a GPU about a hundred instructions.
struct Extent {
  int64_t size;
  uint64_t magic;
  int64_t shift;

  static Extent of(int64_t size) {
    if (size <= 1) return {size, static_cast<uint64_t>(size), 0};
    const int shift = 64 - __builtin_clzll(size - 1);
    const unsigned __int128 excess = (uint64_t{1} << shift) - size;
    return {size, static_cast<uint64_t>((excess << 64) / size) + 1, shift};
  }

  // Exact for 0 <= n < 2^63.
  NG_INLINE int64_t quotient(int64_t n) const {
    return static_cast<int64_t>((multiply_high(n, magic) + n) >> shift);
  }
};

// Dimension 0 is the innermost, and there is always at least one. Strides are in bytes.
template <int kOperands>
struct Loop {
  int64_t ndim;
  int64_t count;
  Extent extent[kMaxLoopDims];
  int64_t stride[kMaxLoopDims][kOperands];

  // The offsets of the first N operands at step `n`. Returns the place within dimension 0.
  template <int N>
  NG_INLINE int64_t locate(int64_t n, int64_t (&offset)[N]) const {
    int64_t innermost = n;
    NG_UNROLL
    for (int k = 0; k < N; ++k) offset[k] = ndim == 1 ? n * stride[0][k] : 0;
    if (ndim == 1) return n;
    NG_NO_UNROLL
    for (int dim = 0; dim < ndim; ++dim) {
      const int64_t outer = dim + 1 < ndim ? extent[dim].quotient(n) : 0;
      const int64_t place = n - outer * extent[dim].size;
      NG_UNROLL
      for (int k = 0; k < N; ++k) offset[k] += place * stride[dim][k];
      if (dim == 0) innermost = place;
      n = outer;
    }
    return innermost;
  }

  // Whether step n of the operand lies at n * step, over the whole loop.
  NG_INLINE bool is_linear(int operand, int64_t step) const {
    for (int dim = 0; dim < ndim; ++dim) {
      if (extent[dim].size > 1 && stride[dim][operand] != step) return false;
      step *= extent[dim].size;
    }
    return true;
  }

  // Calls `body(offset, first, length)` for each piece of [begin, end) along dimension 0.
  template <class Body>
  NG_INLINE void for_each_run(int64_t begin, int64_t end, Body&& body) const {
    while (begin < end) {
      int64_t offset[kOperands];
      int64_t place = locate(begin, offset);
      // Short rows are common, so step along dimension 1 without dividing again.
      int64_t rows = 1;
      if (ndim > 1) {
        const int64_t row = extent[0].quotient(begin);
        rows = (extent[1].quotient(row) + 1) * extent[1].size - row;
      }
      for (; rows > 0 && begin < end; --rows) {
        const int64_t length = smaller(extent[0].size - place, end - begin);
        body(offset, begin, length);
        begin += length;
        NG_UNROLL
        for (int k = 0; k < kOperands; ++k) offset[k] += stride[1][k] - place * stride[0][k];
        place = 0;
      }
    }
  }
};

}  // namespace numguard
