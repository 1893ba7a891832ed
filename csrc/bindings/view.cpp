#include "bindings/view.h"

#include <algorithm>

namespace numguard::bindings {
namespace {

int host_or_emulated() { return is_emulated() ? 0 : kHost; }

void set_dtype(View& view, dlpack::TypeCode code, int bits) {
  view.item_size = bits / 8, view.code = code;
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
        throw Declined();
    }
  }();
}

template <class Int>
void set_layout(View& view, int ndim, const Int* shape, const Int* strides, int64_t unit) {
  decline_unless(ndim <= kMaxViewDims);
  view.ndim = ndim, view.count = 1;
  // A CPU reads at any address, as torch's own kernels do there.
  int64_t low_bits = view.device == kHost ? 0 : reinterpret_cast<intptr_t>(view.data);
  for (int dim = ndim - 1; dim >= 0; --dim) {
    view.shape[dim] = shape[dim];
    view.stride[dim] = shape[dim] == 1 ? 0
                       : strides       ? strides[dim] * unit
                                       : view.count * view.item_size;
    view.count *= shape[dim];
    low_bits |= view.stride[dim];
  }
  decline_unless(view.count == 0 || !(low_bits & (view.item_size / view.parts - 1)));
}

// The wrapper keeps its array alive, and NumPy does not move the data of an array in use.
View array_view(py::handle wrapper) {
  const py::buffer_info buffer =
      py::reinterpret_borrow<py::buffer>(wrapper.attr("array")).request();
  const auto kind = buffer.format.empty() ? 0 : buffer.format[0];
  const auto is_one_of = [&](const char* kinds) { return std::strchr(kinds, kind) != nullptr; };
  decline_unless(kind && is_one_of("efdZbhilqBHILQ?"));  // a byte order comes first
  View view;
  view.data = static_cast<char*>(buffer.ptr), view.device = host_or_emulated();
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

View describe(py::handle tensor) {
  dlpack::Tensor exported;
  if (torch.table->describe(tensor.ptr(), &exported) != 0) {
    PyErr_Clear();  // sparse, meta, batched and the like
    throw Declined();
  }
  const auto where = exported.device_type;
  decline_unless(exported.lanes == 1 && exported.bits % 8 == 0 && where <= dlpack::kCudaHost);
  View view;
  view.data = static_cast<char*>(exported.data) + exported.byte_offset;
  view.in_host_memory = where != dlpack::kCuda;
  view.device = view.in_host_memory ? host_or_emulated() : exported.device_id;
  set_dtype(view, exported.code, exported.bits);
  set_layout(view, exported.ndim, exported.shape, exported.strides, view.item_size);
  return view;
}

}  // namespace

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

View View::unsqueezed(int dim) const {
  View wider = *this;
  wider.append(1);
  std::copy_backward(shape + dim, shape + ndim, wider.shape + ndim + 1);
  std::copy_backward(stride + dim, stride + ndim, wider.stride + ndim + 1);
  wider.shape[dim] = 1, wider.stride[dim] = 0;
  return wider;
}

View View::expanded(const Shape& to) const {
  decline_unless(ndim <= to.ndim);
  View wider = *this;
  while (wider.ndim < to.ndim) wider = wider.unsqueezed(0);
  wider.broadcast(to), wider.count = wider.elements();
  decline_unless(wider.has_shape_of(to));
  return wider;
}

bool View::is_walked_evenly(const Shape& over, int begin, int end, int64_t& step) const {
  int64_t inner = 1;
  step = 0;
  for (int dim = end - 1; dim >= begin; inner *= over.shape[dim--]) {
    if (over.shape[dim] <= 1) continue;
    if (inner == 1) step = stride[dim];
    if (stride[dim] != step * inner) return count == 0;
  }
  return true;
}

View fresh_view(py::handle tensor) { return describe(tensor); }

View raw_view(py::handle tensor) {
  decline_unless(is_plain_tensor(tensor));
  if (py::type::handle_of(tensor).is(torch.ForeignArray)) return array_view(tensor);
  const View view = describe(tensor);
  // Storage that is freed, or was never there, is exported as the tensor's offset from null.
  const int64_t offset = as_integer(invoke(torch.storage_offset, tensor)) * view.item_size;
  if (view.count > 0 && (reinterpret_cast<intptr_t>(view.data) == offset || !view.data))
    decline_unless(ask(torch.holds_values, tensor));
  decline_unless(view.parts == 1 || !ask(torch.is_conj, tensor));
  return view;
}

bool is_negated(py::handle tensor) { return ask(torch.is_neg, tensor); }

View view(py::handle tensor) {
  const View view = raw_view(tensor);
  decline_unless(!is_negated(tensor));
  return view;
}

}  // namespace numguard::bindings
