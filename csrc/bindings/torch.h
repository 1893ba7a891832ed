// The little of torch that an entry needs, through Python objects that are looked up once.
#pragma once

#include <pybind11/pybind11.h>

#include "bindings/dlpack.h"
#include "core/dtype.h"

namespace numguard::bindings {

namespace py = pybind11;

// Thrown where the kernels cannot take a call, before anything is written. Python then routes it.
struct Declined {};

inline void decline_unless(bool condition) {
  if (!condition) throw Declined();
}

// Each is an attribute of what `bind` is given: see numguard/_core/gateway.py.
// clang-format off
#define NG_BOUND(X)                                                                               \
  X(Tensor) X(Parameter) X(ForeignArray) X(Module) X(dtypes) X(empty_like) X(new_empty)           \
  X(is_neg) X(is_conj) X(is_inference) X(storage_offset) X(holds_values) X(dispatch_modes)        \
  X(is_jit_tracing) X(in_func_transform) X(forward_ad) X(has_function_modes)                      \
  X(without_function_modes) X(is_grad_enabled) X(is_inference_mode_enabled)                       \
  X(is_autocast_enabled) X(is_deterministic) X(get_num_threads) X(increment_version)              \
  X(exchange_device) X(restore_device) X(open_device) X(switched) X(read_switches) X(linalg)      \
  X(cat)
// clang-format on

// Set once, and kept for the life of the process.
struct Torch {
  const dlpack::ExchangeTable* table;
#define NG_MEMBER(name) py::handle name;
  NG_BOUND(NG_MEMBER)
#undef NG_MEMBER
};
inline Torch torch;

void bind(py::handle bound);
const dlpack::ExchangeTable* stand_in_table(py::handle stand_in);

// A string that is made once, for naming an attribute.
#define NG_NAME(text)                                               \
  ([]() -> PyObject* {                                              \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())

inline py::object own(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object share(py::handle object) { return py::reinterpret_borrow<py::object>(object); }

template <class... Arguments>
py::object invoke(py::handle function, const Arguments&... arguments) {
  PyObject* const stack[] = {nullptr, arguments.ptr()...};
  return own(PyObject_Vectorcall(function.ptr(), stack + 1,
                                 sizeof...(arguments) | PY_VECTORCALL_ARGUMENTS_OFFSET, nullptr));
}

template <class... Arguments>
bool ask(py::handle function, const Arguments&... arguments) {
  return invoke(function, arguments...).ptr() == Py_True;
}

inline py::object attribute(py::handle object, PyObject* name) {
  return own(PyObject_GetAttr(object.ptr(), name));
}

// The exchange table exports wrapper subclasses and fake tensors without complaint, so this allows
// types and does not deny them.
inline bool is_plain_tensor(py::handle object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch.Tensor) || type.is(torch.Parameter) || type.is(torch.ForeignArray);
}

inline bool is_sequence(py::handle object) {
  return PyTuple_CheckExact(object.ptr()) || PyList_CheckExact(object.ptr());
}
inline bool is_number(py::handle object) {
  return PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr());
}
inline bool is_text(py::handle object, PyObject* name) {
  return object.ptr() == name ||
         (PyUnicode_Check(object.ptr()) && PyUnicode_Compare(object.ptr(), name) == 0);
}

// These decline anything else, so that Python can say what is wrong with it.
double as_number(py::handle object);
int64_t as_integer(py::handle object);
bool as_flag(py::handle object);

// Whether no compiler, tracer, dispatch mode or transform needs to see ops.
bool is_plain_eager();
inline bool requires_grad(py::handle tensor) {
  return attribute(tensor, NG_NAME("requires_grad")).ptr() == Py_True;
}
// Whether torch would let an in-place op go ahead, leaving autograd aside.
bool is_writable(py::handle tensor);

py::handle dtype_object(DType dtype);
DType as_dtype(py::handle object);

constexpr int kMaxViewDims = 16;

struct Shape {
  int ndim = 0;
  int64_t shape[kMaxViewDims];

  Shape() = default;
  Shape(const int64_t* begin, const int64_t* end) { append(begin, end); }

  Shape& append(int64_t size) {
    decline_unless(ndim < kMaxViewDims);
    return shape[ndim++] = size, *this;
  }
  Shape& append(const int64_t* begin, const int64_t* end) {
    while (begin < end) append(*begin++);
    return *this;
  }
  const int64_t* end() const { return shape + ndim; }
  int64_t elements() const {
    int64_t count = 1;
    for (int dim = 0; dim < ndim; ++dim) count *= shape[dim];
    return count;
  }
  bool has_shape_of(const Shape& other) const {
    return ndim == other.ndim && std::equal(shape, end(), other.shape);
  }
  // Grows to take `other` too. Declines if the two do not broadcast.
  void broadcast(const Shape& other);
  py::tuple as_tuple() const;
};

// Without a `dtype` they keep that of `like`.
py::object empty_like(py::handle like, py::handle dtype = {});
py::object new_empty(py::handle like, const Shape& shape, py::handle dtype = {});

// A mode such as torch.device's would otherwise run in Python for each question about a tensor.
class WithoutFunctionModes {
 public:
  WithoutFunctionModes();
  ~WithoutFunctionModes();

 private:
  py::object guard_;
};

}  // namespace numguard::bindings
