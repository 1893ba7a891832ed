// Float tensors of one device as a list for a scan, described without work that grows with them.
#pragma once

#include "bindings/target.h"

namespace numguard::bindings {

class Tensors {
 public:
  // A scan that only looks for faults `skips_repeats`: it reads a dimension of stride 0 once.
  void add(const View& view, int place, bool skips_repeats = false) {
    ScanTensor tensor = {
        view.data, view.count, place, -1, view.dtype, static_cast<uint8_t>(view.parts), true};
    if (!view.is_contiguous()) {
      Plan<2> plan;
      for (int dim = 0; dim < view.ndim; ++dim)
        plan.add(skips_repeats && view.stride[dim] == 0 ? 1 : view.shape[dim]);
      int64_t row_major = 1;
      for (int dim = view.ndim - 1; dim >= 0; row_major *= view.shape[dim--])
        plan[dim].stride = {view.stride[dim], row_major};
      const Loop<2> loop = plan.follow(0).loop();
      loops_.push_back({loop, view.count / std::max<int64_t>(loop.count, 1)});
      tensor.count = loop.count, tensor.loop = loops_.size() - 1;
      tensor.dense = loop.is_linear(0, view.item_size);
    }
    tensors_.push_back(tensor);
    elements_ += tensor.count;
  }

  // For one that is to be changed in place, which torch would do without recording it.
  void add_for_writing(py::handle tensor, const View& view, int place, bool grad_mode) {
    decline_unless(is_arithmetic_float(view.dtype) && !is_negated(tensor) && is_writable(tensor) &&
                   !(grad_mode && requires_grad(tensor)));
    add_unshared(view, place);
  }

  // For one whose memory no other such tensor may share.
  void add_unshared(const View& view, int place) {
    decline_unless(!view.may_overlap_itself());
    add(view, place), spans_.push_back(view.span());
  }

  // Python tells a repeat from an interleaving from a real overlap.
  void decline_overlap() {
    std::sort(spans_.begin(), spans_.end());
    for (size_t i = 1; i < spans_.size(); ++i)
      decline_unless(spans_[i].first >= spans_[i - 1].second);
  }

  void set_last_use(GradientUse use) { tensors_.back().use = use; }
  void reserve(size_t count) { tensors_.reserve(count); }
  bool empty() const { return tensors_.empty(); }
  const std::vector<ScanTensor>& all() const { return tensors_; }
  TensorList list() const {
    return {tensors_.data(), static_cast<int64_t>(tensors_.size()), loops_.data()};
  }
  int64_t elements() const { return elements_; }

  std::vector<Finding> scan_on_cpu(const ScanEffects& effects) const {
    if (empty()) return {};
    return Target::on_cpu(elements_,
                          [&](int threads) { return cpu::scan(list(), effects, threads); });
  }

 private:
  std::vector<ScanTensor> tensors_;
  std::vector<ScanLoop> loops_;
  std::vector<std::pair<char*, char*>> spans_;
  int64_t elements_ = 0;
};

}  // namespace numguard::bindings
