#include <cmath>

#include "bindings/plan.h"
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

// The float tensors of a Python list, described without any work that grows with their size.
class Tensors {
 public:
  // The tuple keeps every tensor alive while the GIL is released.
  Tensors(const Target& target, py::handle list, bool writes)
      : items_(py::reinterpret_borrow<py::object>(list)) {
    const bool grad_mode = writes && is_grad_enabled();
    tensors_.reserve(items_.size());
    for (int place = 0, size = items_.size(); place < size; ++place) {
      const py::handle item = this->item(place);
      if (item.is_none()) continue;
      const View view = raw_view(item);
      target.claim(view);
      if (!is_float(view.dtype) || view.count == 0) continue;
      if (writes && (!is_arithmetic_float(view.dtype) || is_negated(item) ||
                     !can_write_unrecorded(item, grad_mode)))
        throw_unreadable();
      add(view, place, writes);
    }
    if (writes) refuse_overlap();
  }

  py::handle item(int64_t place) const { return PyTuple_GET_ITEM(items_.ptr(), place); }
  const std::vector<ScanTensor>& all() const { return tensors_; }
  TensorList list() const {
    return {tensors_.data(), static_cast<int64_t>(tensors_.size()), loops_.data()};
  }
  int64_t elements() const { return elements_; }

 private:
  void add(const View& view, int place, bool writes) {
    ScanTensor tensor = {
        view.data, view.count, place, -1, view.dtype, static_cast<uint8_t>(view.parts), true};
    if (!view.is_contiguous()) {
      Plan<2> plan;
      for (int dim = 0; dim < view.ndim; ++dim) plan.add(view.shape[dim]);
      int64_t row_major = 1;
      for (int dim = view.ndim - 1; dim >= 0; row_major *= view.shape[dim--])
        plan[dim].stride = {view.stride[dim], row_major};
      plan.follow(0);
      const ScanLoop& loop = loops_.emplace_back(plan.loop());
      tensor.loop = loops_.size() - 1;
      tensor.dense = loop.is_linear(0, view.item_size);
    }
    tensors_.push_back(tensor);
    if (writes && view.may_overlap_itself()) throw_unreadable();
    if (writes) spans_.push_back(view.span());
    elements_ += view.count;
  }

  // Python tells a repeat from an interleaving from a real overlap.
  void refuse_overlap() {
    std::sort(spans_.begin(), spans_.end());
    for (size_t i = 1; i < spans_.size(); ++i) {
      if (spans_[i].first < spans_[i - 1].second) throw_unreadable();
    }
  }

  py::tuple items_;
  std::vector<ScanTensor> tensors_;
  std::vector<ScanLoop> loops_;
  std::vector<std::pair<char*, char*>> spans_;
  int64_t elements_ = 0;
};

template <class T>
T* one_element(const View& view, DType dtype) {
  require(!view.data || (view.count == 1 && view.dtype == dtype), "a flag of one element");
  return view.as<T>();
}

// On the CPU, returns `(place, NaN, +inf, -inf, first index)` for each bad tensor.
py::object scan(py::handle where, py::handle list, py::handle factor, py::handle fill,
                py::handle rows, py::handle found_inf, py::handle verdict) {
  const Target target(where);
  const Tensors tensors(target, list, !factor.is_none() || !fill.is_none());
  const View scale = target.optional(factor), report = target.optional(rows);
  require(!scale.data || (scale.count == 1 && is_arithmetic_float(scale.dtype)), "one factor");
  const ScanEffects effects = {scale.data,
                               scale.dtype,
                               !fill.is_none(),
                               fill.is_none() ? 0 : fill.cast<double>(),
                               one_element<bool>(target.optional(verdict), DType::kBool),
                               one_element<float>(target.optional(found_inf), DType::kFloat32),
                               report.as<int64_t>()};
  for (const ScanTensor& tensor : tensors.all()) {
    if (effects.fills && !(std::abs(effects.fill) <= range_of<double>(tensor.dtype).largest))
      throw_unreadable();
    if (!target.on_gpu() || !report.data) continue;
    require(report.dtype == DType::kInt64 && report.count >= 4 * (tensor.place + 1),
            "a row for each tensor");
    if (is_negated(tensors.item(tensor.place))) throw_unreadable();
  }
  if (target.on_gpu()) {
    if constexpr (kWithCuda) cuda::scan(tensors.list(), effects, target.launch());
    return py::none();
  }
  py::list found;
  for (const cpu::Finding& each : Target::without_gil(tensors.elements(), [&] {
         return cpu::scan(tensors.list(), effects, target.threads());
       })) {
    // Asking only the bad tensors about a pending negation keeps it off the common path.
    const int flip = is_negated(tensors.item(each.place));
    found.append(py::make_tuple(each.place, each.count[kNaN], each.count[kPositiveInfinity + flip],
                                each.count[kNegativeInfinity - flip], each.first));
  }
  return found;
}

void total_norm(py::handle where, py::handle list, double power, py::handle out,
                py::handle scratch) {
  const Target target(where);
  const Tensors tensors(target, list, false);
  for (const ScanTensor& tensor : tensors.all()) {
    if (!is_arithmetic_float(tensor.dtype) || tensor.parts != 1) throw_unreadable();
  }
  const Order order = power == 2 ? Order::kTwo : power == 1 ? Order::kOne : Order::kMax;
  double* const norm = one_element<double>(target.input(out), DType::kFloat64);
  if (!target.on_gpu()) {
    *norm = Target::without_gil(tensors.elements(), [&] {
      return cpu::total_norm(tensors.list(), order, target.threads());
    });
  } else if constexpr (kWithCuda) {
    const View sums = target.input(scratch);
    require(sums.dtype == DType::kFloat64 && sums.count == 2 * cuda::kNormBlocks, "its scratch");
    cuda::total_norm(tensors.list(), order, norm, sums.as<NormSum>(), target.launch());
  }
}

}  // namespace

void define_scan(py::module_& module) {
  module.def("scan", scan);
  module.def("total_norm", total_norm);
  module.attr("NORM_SCRATCH") = 2 * cuda::kNormBlocks;
}

}  // namespace numguard::bindings
