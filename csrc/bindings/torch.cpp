#include "bindings/torch.h"

namespace numguard::bindings {
namespace {

// `stack` has room for one more.
py::object allocate(py::handle function, PyObject** stack, int count, py::handle dtype) {
  static PyObject* const keywords = PyTuple_Pack(1, NG_NAME("dtype"));
  stack[count] = dtype.ptr();
  return own(PyObject_Vectorcall(function.ptr(), stack, count, dtype ? keywords : nullptr));
}

}  // namespace

void bind(py::handle bound) {
  const py::object table = bound.attr("table");
  torch.table =
      table.is_none() ? nullptr : table.cast<py::capsule>().get_pointer<dlpack::ExchangeTable>();
  if (!torch.table || torch.table->major_version != 1 || !torch.table->describe)
    torch.table = stand_in_table(bound.attr("stand_in"));
#define NG_LOOK_UP(name) torch.name = py::object(bound.attr(#name)).release();
  NG_BOUND(NG_LOOK_UP)
#undef NG_LOOK_UP
}

double as_number(py::handle object) {
  return PyFloat_Check(object.ptr()) ? PyFloat_AS_DOUBLE(object.ptr()) : as_integer(object);
}

int64_t as_integer(py::handle object) {
  decline_unless(PyLong_CheckExact(object.ptr()));
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  decline_unless(!overflow);
  return value;
}

bool as_flag(py::handle object) {
  decline_unless(PyBool_Check(object.ptr()));
  return object.ptr() == Py_True;
}

bool is_plain_eager() {
  // Dual tensors say that they require no gradient, so only the active level gives them away.
  return PyLong_AsLong(invoke(torch.dispatch_modes).ptr()) == 0 && !ask(torch.in_func_transform) &&
         !ask(torch.is_jit_tracing) &&
         PyLong_AsLong(attribute(torch.forward_ad, NG_NAME("_current_level")).ptr()) < 0;
}

bool is_writable(py::handle tensor) {
  return !ask(torch.is_inference, tensor) || ask(torch.is_inference_mode_enabled);
}

py::handle dtype_object(DType dtype) { return PyTuple_GET_ITEM(torch.dtypes.ptr(), int(dtype)); }

DType as_dtype(py::handle object) {
  for (int dtype = 0; is_arithmetic_float(DType(dtype)); ++dtype) {
    if (object.is(dtype_object(DType(dtype)))) return DType(dtype);
  }
  throw Declined();
}

void Shape::broadcast(const Shape& other) {
  if (other.ndim > ndim) {
    const Shape shorter = *this;
    *this = other;
    return broadcast(shorter);
  }
  for (int dim = 0; dim < other.ndim; ++dim) {
    int64_t& size = shape[ndim - other.ndim + dim];
    decline_unless(size == 1 || other.shape[dim] == 1 || size == other.shape[dim]);
    if (size == 1) size = other.shape[dim];
  }
}

py::tuple Shape::as_tuple() const {
  py::tuple sizes(ndim);
  for (int dim = 0; dim < ndim; ++dim)
    PyTuple_SET_ITEM(sizes.ptr(), dim, PyLong_FromLongLong(shape[dim]));
  return sizes;
}

py::object empty_like(py::handle like, py::handle dtype) {
  PyObject* stack[2] = {like.ptr()};
  return allocate(torch.empty_like, stack, 1, dtype);
}

py::object new_empty(py::handle like, const Shape& shape, py::handle dtype) {
  const py::tuple sizes = shape.as_tuple();
  PyObject* stack[kMaxViewDims + 2] = {like.ptr(), sizes.ptr()};
  // torch parses separate sizes a microsecond faster than a tuple.
  for (int dim = 0; dim < shape.ndim; ++dim) stack[1 + dim] = PyTuple_GET_ITEM(sizes.ptr(), dim);
  return allocate(torch.new_empty, stack, 1 + std::max(shape.ndim, 1), dtype);
}

WithoutFunctionModes::WithoutFunctionModes() {
  if (!ask(torch.has_function_modes)) return;
  guard_ = invoke(torch.without_function_modes);
  guard_.attr("__enter__")();
}

WithoutFunctionModes::~WithoutFunctionModes() {
  if (guard_) guard_.attr("__exit__")(py::none(), py::none(), py::none());
}

}  // namespace numguard::bindings
