#include "bindings/view.h"

#include <algorithm>

namespace numguard::bindings {
namespace {

// Set once, and kept for the life of the process.
struct Torch {
  const dlpack::ExchangeTable* table;
  py::handle module, tensor, parameter, foreign, unreadable;
  py::handle is_neg, is_conj, is_inference, requires_grad;
} torch;

// A view of freed or absent storage is exported as its offset from null. No real mapping of a
// position-independent process lies this low; where one does, the closer look only costs time.
constexpr uintptr_t kSuspiciousAddress = uintptr_t{1} << 40;

bool is_true(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result).ptr() == Py_True;
}

// Calls an unbound method, which saves looking it up on each tensor.
bool ask(py::handle method, py::handle tensor) {
  return is_true(PyObject_CallOneArg(method.ptr(), tensor.ptr()));
}

void set_dtype(View& view, dlpack::TypeCode code, int bits) {
  view.item_size = bits / 8;
  if (code == dlpack::kComplex) view.parts = 2, code = dlpack::kFloat, bits /= 2;
  view.dtype = [&] {
    switch (code) {
      case dlpack::kFloat:
        return bits == 64 ? DType::kFloat64 : bits == 32 ? DType::kFloat32 : DType::kFloat16;
      case dlpack::kBFloat:
        return DType::kBFloat16;
      case dlpack::kInt:
        return bits == 64   ? DType::kInt64
               : bits == 32 ? DType::kInt32
               : bits == 16 ? DType::kInt16
                            : DType::kInt8;
      case dlpack::kUInt:
        return bits == 8 ? DType::kUInt8 : DType::kOtherInteger;
      case dlpack::kBool:
        return DType::kBool;
      case dlpack::kE4M3:
        return DType::kFloat8E4M3;
      case dlpack::kE5M2:
        return DType::kFloat8E5M2;
      case dlpack::kE4M3NoNegativeZero:
      case dlpack::kE5M2NoNegativeZero:
        return DType::kFloat8NoNegativeZero;
      case dlpack::kE8M0:
        return DType::kFloat8E8M0;
      default:
        throw_unreadable();
    }
  }();
}

template <class Int>
void set_layout(View& view, int ndim, const Int* shape, const Int* strides, int64_t unit) {
  if (ndim > kMaxViewDims) throw_unreadable();
  view.ndim = ndim, view.count = 1;
  int64_t low_bits = reinterpret_cast<intptr_t>(view.data);
  for (int dim = ndim - 1; dim >= 0; --dim) {
    view.shape[dim] = shape[dim];
    view.stride[dim] = shape[dim] == 1 ? 0
                       : strides       ? strides[dim] * unit
                                       : view.count * view.item_size;
    view.count *= shape[dim];
    low_bits |= view.stride[dim];
  }
  if (view.count > 0 && (low_bits & (view.item_size / view.parts - 1))) throw_unreadable();
}

// The wrapper keeps its array alive, and NumPy does not move the data of an array in use.
View array_view(py::handle wrapper) {
  const py::buffer_info buffer =
      py::reinterpret_borrow<py::buffer>(wrapper.attr("array")).request();
  const auto kind = buffer.format.empty() ? 0 : buffer.format[0];
  const auto is_one_of = [&](const char* kinds) { return std::strchr(kinds, kind) != nullptr; };
  if (!kind || !is_one_of("efdZbhilqBHILQ?")) throw_unreadable();  // a byte order comes first
  View view;
  view.data = static_cast<char*>(buffer.ptr);
  const auto integer = is_one_of("bhilq") ? dlpack::kInt
                       : kind == '?'      ? dlpack::kBool
                                          : dlpack::kUInt;
  set_dtype(view,
            kind == 'Z'        ? dlpack::kComplex
            : is_one_of("efd") ? dlpack::kFloat
                               : integer,
            8 * buffer.itemsize);
  set_layout(view, buffer.ndim, buffer.shape.data(), buffer.strides.data(), 1);
  return view;
}

void require_storage(py::handle tensor) {
  if (tensor.attr("_is_zerotensor")().cast<bool>()) throw_unreadable();
  if (torch.module.attr("_is_functional_tensor")(tensor).cast<bool>()) throw_unreadable();
  if (tensor.attr("untyped_storage")().attr("nbytes")().cast<int64_t>() == 0) {
    throw py::value_error("this tensor's storage has been freed, so it has no values to read");
  }
}

}  // namespace

void bind(py::capsule table, py::type tensor, py::type parameter, py::type foreign,
          py::type unreadable) {
  torch.table = table.get_pointer<dlpack::ExchangeTable>();
  if (torch.table->major_version != 1 || !torch.table->describe) {
    throw py::import_error("this torch has a DLPack exchange table that numguard cannot read");
  }
  const auto member = [&](const char* name) { return py::object(tensor.attr(name)).release(); };
  torch.is_neg = member("is_neg"), torch.is_conj = member("is_conj"),
  torch.is_inference = member("is_inference");
  torch.requires_grad = PyUnicode_InternFromString("requires_grad");
  torch.module = py::module_::import("torch").release();
  torch.tensor = tensor.release(), torch.parameter = parameter.release();
  torch.foreign = foreign.release(), torch.unreadable = unreadable.release();
}

void throw_unreadable() {
  PyErr_SetNone(torch.unreadable.ptr());
  throw py::error_already_set();
}

void require(bool condition, const char* what) {
  if (!condition) throw py::value_error(std::string("numguard's kernel needs ") + what);
}

bool View::is_contiguous() const {
  int64_t step = item_size;
  for (int dim = ndim - 1; dim >= 0; step *= shape[dim--]) {
    if (shape[dim] > 1 && stride[dim] != step) return count == 0;
  }
  return true;
}

bool View::has_shape_of(const View& other) const {
  return ndim == other.ndim && std::equal(shape, shape + ndim, other.shape);
}

bool View::may_overlap_itself() const {
  if (is_contiguous()) return false;
  for (int dim = 0; dim < ndim; ++dim) {
    int64_t inner_reach = item_size;
    for (int other = 0; other < ndim; ++other) {
      const int64_t step = std::abs(stride[other]);
      if (other != dim && step <= std::abs(stride[dim])) inner_reach += step * (shape[other] - 1);
    }
    if (shape[dim] > 1 && std::abs(stride[dim]) < inner_reach) return true;
  }
  return false;
}

bool View::may_overlap(const View& other) const {
  return count && other.count && span().first < other.span().second &&
         other.span().first < span().second;
}

std::pair<char*, char*> View::span() const {
  std::pair<char*, char*> ends = {data, data + item_size};
  for (int dim = 0; dim < ndim; ++dim)
    (stride[dim] < 0 ? ends.first : ends.second) += stride[dim] * (shape[dim] - 1);
  return ends;
}

View raw_view(py::handle tensor) {
  // The table exports wrapper subclasses and fake tensors without complaint, so allow, not deny.
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(torch.tensor) && !type.is(torch.parameter)) {
    if (type.is(torch.foreign)) return array_view(tensor);
    throw_unreadable();
  }
  dlpack::Tensor exported;
  if (torch.table->describe(tensor.ptr(), &exported) != 0) {
    PyErr_Clear();  // sparse, meta, batched and the like
    throw_unreadable();
  }
  const auto where = exported.device_type;
  if (exported.lanes != 1 || exported.bits % 8 || where > dlpack::kCudaHost) throw_unreadable();
  View view;
  view.data = static_cast<char*>(exported.data) + exported.byte_offset;
  view.device = where == dlpack::kCuda ? exported.device_id : kHost;
  set_dtype(view, exported.code, exported.bits);
  set_layout(view, exported.ndim, exported.shape, exported.strides, view.item_size);
  if (view.count > 0 && reinterpret_cast<uintptr_t>(view.data) < kSuspiciousAddress)
    require_storage(tensor);
  if (view.parts == 2 && ask(torch.is_conj, tensor)) throw_unreadable();
  return view;
}

bool is_negated(py::handle tensor) { return ask(torch.is_neg, tensor); }

View view(py::handle tensor) {
  const View view = raw_view(tensor);
  if (is_negated(tensor)) throw_unreadable();
  return view;
}

bool can_write_unrecorded(py::handle tensor, bool grad_mode) {
  if (grad_mode && is_true(PyObject_GetAttr(tensor.ptr(), torch.requires_grad.ptr()))) return false;
  return !ask(torch.is_inference, tensor) ||
         torch.module.attr("is_inference_mode_enabled")().cast<bool>();
}

bool is_grad_enabled() { return torch.module.attr("is_grad_enabled")().cast<bool>(); }

void* current_stream(int device) {
  void* stream = nullptr;
  if (torch.table->current_stream(dlpack::kCuda, device, &stream) != 0)
    throw py::error_already_set();
  return stream;
}

}  // namespace numguard::bindings
