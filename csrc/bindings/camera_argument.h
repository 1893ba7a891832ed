// One part of a camera as the user gave it: a tensor, or numbers, which travel with the launch.
#pragma once

#include <cmath>

#include "bindings/target.h"

namespace numguard::bindings {

enum Part { kFocalPart, kCentrePart, kMatrixPart, kPosePart, kLensPart };

struct CameraArgument {
  py::object tensor;
  Part part;
  View view;  // of numbers too, which are then doubles
  double numbers[16];

  int own_dims() const { return part == kMatrixPart || part == kPosePart ? 2 : 1; }
  int64_t columns() const { return view.shape[view.ndim - 1]; }
  int64_t rows() const { return own_dims() == 2 ? view.shape[view.ndim - 2] : 1; }

  // Without the ones at its end.
  Shape batch() const {
    Shape batch(view.shape, view.end() - own_dims());
    while (batch.ndim > 0 && batch.shape[batch.ndim - 1] == 1) --batch.ndim;
    return batch;
  }

  void read(py::handle given, Part which) {
    part = which;
    if (is_plain_tensor(given)) {
      view = bindings::view(tensor = share(given));
    } else {
      view.dtype = DType::kFloat64, view.item_size = 8,
      view.data = reinterpret_cast<char*>(numbers);
      read_numbers(given, 0);
      for (int dim = view.ndim - 1, step = 8; dim >= 0; step *= view.shape[dim--])
        view.stride[dim] = step;
    }
    if (part == kFocalPart && view.ndim == 0) view = view.unsqueezed(0);
    decline_unless(view.is_real_float() && view.ndim >= own_dims());
    const int64_t width = columns(), height = rows();
    decline_unless(part == kFocalPart    ? width == 1 || width == 2
                   : part == kCentrePart ? width == 2
                   : part == kLensPart   ? width > 0 && width <= kLensCoefficients
                   : width == 4          ? height == 3 || height == 4
                                         : part == kMatrixPart && width == 3 && height == 3);
  }

  // Calls `body(slot, row, column)` for each number that a camera takes from this.
  template <class Body>
  void for_each_slot(Body&& body) const {
    constexpr int kFirstSlot[] = {kFocalX, kCentreX, kMatrix, kPose, kLens};
    const int step = part == kFocalPart    ? kFocalY - kFocalX
                     : part == kCentrePart ? kCentreY - kCentreX
                                           : 1;
    const int count = part == kFocalPart ? 2 : columns();
    for (int row = 0; row < rows(); ++row) {
      for (int column = 0; column < count; ++column)
        body(kFirstSlot[part] + 4 * row + column * step, row, column);
    }
  }

  char* address(int row, int column) const {
    return view.data + (row ? row * view.stride[view.ndim - 2] : 0) +
           (columns() > 1 ? column * view.stride[view.ndim - 1] : 0);
  }

  // Calls `body(number)` for each camera in the host's memory. `number(row, column)` reads it.
  template <class Body>
  void for_each_camera(Body&& body) const {
    Plan<1> plan;
    for (int dim = 0; dim < view.ndim - own_dims(); ++dim)
      plan.add(view.shape[dim]).stride = {view.stride[dim]};
    const Loop<1> loop = plan.loop();
    for (int64_t i = 0, offset[1]; i < loop.count; ++i) {
      loop.locate(i, offset);
      body([&](int row, int column) {
        return load_float<double>(address(row, column) + offset[0], view.dtype);
      });
    }
  }

  // Whether it is a transform that float32 could spoil, as one of map coordinates, whose large
  // terms cancel. A lone rotation or a lone matrix of intrinsics has no such terms.
  bool needs_double() const {
    if (view.dtype != DType::kFloat64 || own_dims() != 2) return false;
    if (view.device != kHost || batch().ndim > 0) return true;
    const auto m = [&](int row, int column) {
      return column < columns() ? std::abs(at<double>(address(row, column))) : 0;
    };
    if (m(0, 3) + m(1, 3) + m(2, 3) != 0) return true;
    const bool holds_intrinsics = m(1, 0) + m(2, 0) + m(2, 1) == 0 && m(2, 2) == 1 &&
                                  m(0, 1) + m(0, 2) < 4 * m(0, 0) && m(1, 2) < 4 * m(1, 1);
    return part == kMatrixPart && !holds_intrinsics;
  }

 private:
  void read_numbers(py::handle given, int depth) {
    if (!is_sequence(given)) {
      decline_unless(depth == view.ndim && view.count < 16);
      return void(numbers[view.count++] = as_number(given));
    }
    const int64_t size = PySequence_Fast_GET_SIZE(given.ptr());
    if (depth == view.ndim && view.count == 0) view.append(size);
    decline_unless(depth < view.ndim && view.shape[depth] == size && size > 0);
    for (int i = 0; i < size; ++i)
      read_numbers(PySequence_Fast_GET_ITEM(given.ptr(), i), depth + 1);
  }
};

}  // namespace numguard::bindings
