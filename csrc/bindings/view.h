// Python objects as plain descriptions of memory.
#pragma once

#include <pybind11/pybind11.h>

#include <utility>

#include "bindings/dlpack.h"
#include "core/dtype.h"

namespace numguard::bindings {

namespace py = pybind11;

constexpr int kMaxViewDims = 16;
constexpr int kHost = -1;  // in place of a GPU's index

struct View {
  char* data = nullptr;
  int device = kHost;
  DType dtype = DType::kFloat32;
  int parts = 1;  // 2 for a complex type, whose `dtype` is that of a part
  int item_size = 0;
  int ndim = 0;
  int64_t count = 0;
  int64_t shape[kMaxViewDims];
  int64_t stride[kMaxViewDims];  // in bytes; 0 where the size is 1

  bool is_contiguous() const;
  bool has_shape_of(const View& other) const;
  // These two may err towards "yes".
  bool may_overlap_itself() const;
  bool may_overlap(const View& other) const;
  // The lowest byte, and one past the highest.
  std::pair<char*, char*> span() const;
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// Remembers torch's exchange table, the types that hold plain data, and the `Unreadable` class.
void bind(py::capsule table, py::type tensor, py::type parameter, py::type foreign,
          py::type unreadable);

// Tells Python to use the reference. Nothing may have been written yet.
[[noreturn]] void throw_unreadable();
// For what the Python layer should have ruled out, so that a mistake there cannot corrupt memory.
void require(bool condition, const char* what);

// Describes the memory, whatever lazy negation or conjugation is pending on it.
View raw_view(py::handle tensor);
bool is_negated(py::handle tensor);
// Describes the values.
View view(py::handle tensor);
// Whether torch would let an in-place op go ahead, and not record it.
bool can_write_unrecorded(py::handle tensor, bool grad_mode);
bool is_grad_enabled();

void* current_stream(int device);

}  // namespace numguard::bindings
