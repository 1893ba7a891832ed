// DLPack's exchange table for a torch that has none, made of a tensor's Python attributes.
#include "bindings/torch.h"

namespace numguard::bindings {
namespace {

// Attributes of `stand_in` in numguard/_torch/for_ops.py.
py::handle data_ptr, stride, codes, current_stream_of;
bool has_cuda = false;

bool is_true(py::handle tensor, PyObject* name) { return attribute(tensor, name).ptr() == Py_True; }

void read_sizes(const py::object& sizes, int ndim, int64_t* into) {
  for (int dim = 0; dim < ndim; ++dim) into[dim] = as_integer(PyTuple_GET_ITEM(sizes.ptr(), dim));
}

void fill(py::handle tensor, dlpack::Tensor& out) {
  // As with torch's table, they are valid until the next call. The GIL guards them.
  static int64_t shape[kMaxViewDims], strides[kMaxViewDims];
  // This one raises for sparse, batched and other tensors that have no plain memory.
  const py::object address = invoke(data_ptr, tensor);
  PyObject* const code = PyDict_GetItem(codes.ptr(), attribute(tensor, NG_NAME("dtype")).ptr());
  const bool is_cpu = is_true(tensor, NG_NAME("is_cpu"));
  decline_unless(code && (is_cpu || (has_cuda && is_true(tensor, NG_NAME("is_cuda")))));
  const long packed = PyLong_AsLong(code);
  out.code = dlpack::TypeCode(packed >> 8), out.bits = packed & 255, out.lanes = 1;
  out.data = PyLong_AsVoidPtr(address.ptr()), out.byte_offset = 0;
  out.device_type = is_cpu ? dlpack::kCpu : dlpack::kCuda;
  out.device_id =
      is_cpu ? 0 : as_integer(own(PyObject_CallMethodNoArgs(tensor.ptr(), NG_NAME("get_device"))));
  const py::object sizes = attribute(tensor, NG_NAME("shape")), steps = invoke(stride, tensor);
  out.ndim = PyTuple_GET_SIZE(sizes.ptr());
  decline_unless(out.ndim <= kMaxViewDims);
  read_sizes(sizes, out.ndim, shape), read_sizes(steps, out.ndim, strides);
  out.shape = shape, out.strides = strides;
}

template <class Body>
int as_status(Body&& body) {
  try {
    return body(), 0;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const Declined&) {
    PyErr_SetString(PyExc_BufferError, "numguard's kernels cannot read this tensor");
  }
  return -1;
}

int describe_by_attributes(void* tensor, dlpack::Tensor* out) {
  return as_status([&] { fill(static_cast<PyObject*>(tensor), *out); });
}

int ask_for_stream(dlpack::DeviceType, int32_t device, void** out) {
  return as_status(
      [&] { *out = PyLong_AsVoidPtr(invoke(current_stream_of, py::int_(device)).ptr()); });
}

}  // namespace

const dlpack::ExchangeTable* stand_in_table(py::handle stand_in) {
  static const dlpack::ExchangeTable table = {
      1, 0, nullptr, {}, describe_by_attributes, ask_for_stream};
  const auto keep = [&](const char* name) { return py::object(stand_in.attr(name)).release(); };
  data_ptr = keep("data_ptr"), stride = keep("stride"), codes = keep("codes");
  current_stream_of = keep("current_stream"), has_cuda = !current_stream_of.is_none();
  return &table;
}

}  // namespace numguard::bindings
