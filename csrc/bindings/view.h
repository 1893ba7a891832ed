// Python objects as plain descriptions of memory.
#pragma once

#include <utility>

#include "bindings/torch.h"

namespace numguard::bindings {

constexpr int kHost = -1;  // in place of a GPU's index

#ifdef NG_GPU_IS_HOST
constexpr bool kCanEmulate = true;
#else
constexpr bool kCanEmulate = false;
#endif

// A build for the tests can be told to take CPU tensors for those of GPU 0.
inline bool emulates = false;
inline bool is_emulated() { return kCanEmulate && emulates; }

struct View : Shape {
  char* data = nullptr;
  int device = kHost;
  bool in_host_memory = true;  // differs from `device` only in the emulator
  DType dtype = DType::kFloat32;
  dlpack::TypeCode code = dlpack::kFloat;
  int parts = 1;  // 2 for a complex type, whose `dtype` is that of a part
  int item_size = 0;
  int64_t count = 0;
  int64_t stride[kMaxViewDims];  // in bytes; 0 where the size is 1

  View() {}  // not defaulted, which would have `View()` clear the arrays

  bool is_real_float() const { return is_arithmetic_float(dtype) && parts == 1; }
  bool has_dtype_of(const View& other) const {
    return code == other.code && item_size == other.item_size;
  }
  bool is_contiguous() const;
  // These two may err towards "yes".
  bool may_overlap_itself() const;
  bool may_overlap(const View& other) const;
  // The lowest byte, and one past the highest.
  std::pair<char*, char*> span() const;
  // The same memory with one more dimension, of size 1.
  View unsqueezed(int dim) const;
  // The same memory, repeated to a shape that it broadcasts to.
  View expanded(const Shape& to) const;
  // The one stride that walks dimensions `begin` to `end` of `over`, if there is one.
  bool is_walked_evenly(const Shape& over, int begin, int end, int64_t& step) const;
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data);
  }
};

// For what the Python layer should have ruled out, so that a mistake there cannot corrupt memory.
void require(bool condition, const char* what);

// Describes a tensor that was just allocated.
View fresh_view(py::handle tensor);
// Describes the memory, whatever lazy negation is pending on it.
View raw_view(py::handle tensor);
bool is_negated(py::handle tensor);
// Describes the values.
View view(py::handle tensor);

}  // namespace numguard::bindings
