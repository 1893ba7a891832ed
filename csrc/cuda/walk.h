// A Loop in 32 bits, where finding a step takes a GPU a third of the instructions. A loop that
// reaches further is cut into several.
#pragma once

#include <cstdlib>

#include "cuda/intrinsics.h"

namespace numguard::cuda {

// As Extent, below 2^31.
struct SmallExtent {
  uint32_t magic, shift;

  static SmallExtent of(int64_t size) {
    const int shift = size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
    return {uint32_t((((uint64_t{1} << shift) - size) << 32) / size + 1), uint32_t(shift)};
  }
  NG_DEVICE uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * magic >> 32) + n) >> shift;
  }
};

constexpr int kMaxWalkDims = kMaxLoopDims + 1;

template <int kOperands>
struct Walk {
  uint32_t count;
  int ndim;
  // Step n lies at the sum of the weights times n and its quotients. The terms may wrap around.
  struct Dim {
    SmallExtent inner;
    uint32_t weight[kOperands];
  } dims[kMaxWalkDims];

  // A thread's steps are a block apart. Any beyond the end get the offsets of the last.
  template <int kCount>
  NG_DEVICE void locate(uint32_t first, int (&offset)[kCount][kOperands]) const {
    uint32_t n[kCount];
    NG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      n[i] = smaller(first + i * kThreads, count - 1);
      NG_UNROLL
      for (int k = 0; k < kOperands; ++k) offset[i][k] = n[i] * dims[0].weight[k];
    }
    NG_NO_UNROLL
    for (int dim = 1; dim < ndim; ++dim) {
      NG_UNROLL
      for (int i = 0; i < kCount; ++i) {
        n[i] = dims[dim].inner.quotient(n[i]);
        NG_UNROLL
        for (int k = 0; k < kOperands; ++k) offset[i][k] += n[i] * dims[dim].weight[k];
      }
    }
  }
};

// The steps to be walked, of any number and reach. The last operand is a step's own number.
template <int kOperands>
class Space {
 public:
  // From the innermost. `stride` is that of the other operands.
  void add(int64_t size, const int64_t* stride) {
    if (size == 1) return;
    Dim& dim = dims_[ndim_];
    for (int k = 0; k < kOperands; ++k) dim.stride[k] = k + 1 < kOperands ? stride[k] : count();
    dim.size = size, ++ndim_;
  }

  template <int N>
  void add(const Loop<N>& loop) {
    for (int dim = 0; dim < loop.ndim; ++dim) add(loop.extent[dim].size, loop.stride[dim]);
  }

  // Calls `body(walk, start)`. The walk's offsets count from those in `start`.
  template <class Body>
  void for_each_walk(Body&& body) const {
    const int cut = dimension_to_cut();
    if (cut < 0) return body(as_walk(), start_);
    Space half = *this;
    const int64_t middle = half.dims_[cut].size /= 2;
    half.for_each_walk(body);
    half.dims_[cut].size = dims_[cut].size - middle;
    for (int k = 0; k < kOperands; ++k) half.start_[k] += middle * dims_[cut].stride[k];
    half.for_each_walk(body);
  }

 private:
  struct Dim {
    int64_t size, stride[kOperands];

    int64_t reach(int k) const { return (size - 1) * std::abs(stride[k]); }
  };

  int64_t count() const {
    int64_t count = 1;
    for (int dim = 0; dim < ndim_; ++dim) count *= dims_[dim].size;
    return count;
  }

  // The one along which an operand reaches furthest, or -1 if all offsets fit.
  int dimension_to_cut() const {
    for (int k = 0; k < kOperands; ++k) {
      int64_t reach = 0;
      int furthest = 0;
      for (int dim = 0; dim < ndim_; ++dim) {
        reach += dims_[dim].reach(k);
        if (dims_[dim].reach(k) > dims_[furthest].reach(k)) furthest = dim;
      }
      if (reach > INT32_MAX) return furthest;
    }
    return -1;
  }

  Walk<kOperands> as_walk() const {
    Walk<kOperands> walk = {static_cast<uint32_t>(count()), ndim_, {}};
    for (int dim = 0; dim < ndim_; ++dim) {
      const Dim inner = dim ? dims_[dim - 1] : Dim{1, {}};
      walk.dims[dim].inner = SmallExtent::of(inner.size);
      for (int k = 0; k < kOperands; ++k)
        walk.dims[dim].weight[k] = dims_[dim].stride[k] - inner.size * inner.stride[k];
    }
    return walk;
  }

  int ndim_ = 0;
  Dim dims_[kMaxWalkDims];
  int64_t start_[kOperands] = {};
};

}  // namespace numguard::cuda
