// From shapes and strides to the shortest loop that covers them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>

#include "bindings/view.h"
#include "core/loop.h"

namespace numguard::bindings {

template <int kOperands>
class Plan {
 public:
  struct Dim {
    int64_t size;
    std::array<int64_t, kOperands> stride;
  };

  // Outermost first.
  Dim& add(int64_t size) {
    decline_unless(ndim_ < kCapacity);
    return dims_[ndim_++] = {size, {}};
  }

  Dim& operator[](int dim) { return dims_[dim]; }

  // Lines the view up with the last dimensions added, as broadcasting does.
  void broadcast(int operand, const View& view) {
    require(view.ndim <= ndim_, "operands that broadcast");
    for (int dim = 0; dim < ndim_ - view.ndim; ++dim) dims_[dim].stride[operand] = 0;
    for (int dim = 0; dim < view.ndim; ++dim) {
      Dim& own = dims_[ndim_ - view.ndim + dim];
      require(view.shape[dim] == own.size || view.shape[dim] == 1, "operands that broadcast");
      own.stride[operand] = view.stride[dim];
    }
  }

  // Walks in the order of one operand's memory. A repeated dimension goes outermost.
  Plan& follow(int operand) {
    const auto reach = [&](const Dim& dim) {
      return dim.stride[operand] ? std::abs(dim.stride[operand]) : INT64_MAX;
    };
    for (int i = 1; i < ndim_; ++i) {
      for (int j = i; j > 0 && reach(dims_[j - 1]) < reach(dims_[j]); --j)
        std::swap(dims_[j - 1], dims_[j]);
    }
    return *this;
  }

  // Drops dimensions of size 1, and joins neighbours that every operand steps through evenly.
  void simplify() {
    int kept = 0;
    for (int i = 0; i < ndim_; ++i) {
      const Dim dim = dims_[i];
      if (dim.size == 1) continue;
      bool joins = kept > 0;
      for (int k = 0; joins && k < kOperands; ++k)
        joins = dims_[kept - 1].stride[k] == dim.stride[k] * dim.size;
      if (joins) {
        dims_[kept - 1] = {dims_[kept - 1].size * dim.size, dim.stride};
      } else {
        dims_[kept++] = dim;
      }
    }
    ndim_ = kept;
  }

  // Removes the innermost dimension if `wanted(dim)`, and returns its size; else 1.
  template <class Wanted>
  int64_t take_innermost(Wanted&& wanted) {
    simplify();
    return ndim_ > 0 && wanted(dims_[ndim_ - 1]) ? dims_[--ndim_].size : 1;
  }

  Loop<kOperands> loop() {
    simplify();
    decline_unless(ndim_ <= kMaxLoopDims);
    if (ndim_ == 0) add(1);
    Loop<kOperands> loop = {};
    loop.ndim = ndim_, loop.count = 1;
    for (int i = 0; i < ndim_; ++i) {
      const Dim& dim = dims_[ndim_ - 1 - i];
      loop.extent[i] = Extent::of(dim.size);
      loop.count *= dim.size;
      std::copy(dim.stride.begin(), dim.stride.end(), loop.stride[i]);
    }
    return loop;
  }

 private:
  static constexpr int kCapacity = kMaxViewDims;
  Dim dims_[kCapacity];
  int ndim_ = 0;
};

}  // namespace numguard::bindings
