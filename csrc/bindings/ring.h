// Scans whose verdicts stay on the GPUs, one slot a tensor, until the tracer reads them all at
// once.
#pragma once

#include <map>

#include "bindings/tensors.h"

namespace numguard::bindings {

// The float tensors in some nest of lists, each with its place among all the tensors there.
struct Floats {
  Tensors tensors;
  py::handle first;
  int device = kHost, count = 0;
  int64_t bytes = 0;  // of all tensors on a GPU, whatever their dtype

  explicit Floats(py::handle value) { add(value); }

  bool are_finite_on_cpu() const { return tensors.scan_on_cpu(ScanEffects()).empty(); }

 private:
  void add(py::handle value) {
    if (is_sequence(value)) {
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value.ptr()); ++i)
        add(PySequence_Fast_GET_ITEM(value.ptr(), i));
    } else if (PyObject_TypeCheck(value.ptr(),
                                  reinterpret_cast<PyTypeObject*>(torch.Tensor.ptr()))) {
      const View view = raw_view(value);
      const int place = count++;
      if (view.device != kHost) bytes += view.count * view.item_size;
      if (!view.count || !is_float(view.dtype)) return;
      decline_unless(!first || view.device == device);
      tensors.add(view, place, true), device = view.device, first = value;
    }
  }
};

class Ring {
 public:
  static constexpr int kSlots = 16384;

  explicit Ring(int64_t memory_limit) : memory_limit_(memory_limit) {}

  // The tracer must read the ring before it adds to a full one.
  bool is_full() const { return next_ >= kSlots / 2 || held_ > memory_limit_; }

  // Launches the scan, and returns the slot of the first tensor. `bytes` are held until it is read.
  int scan(const Floats& floats, int64_t bytes) {
    decline_unless(next_ + floats.count < kSlots && (floats.device != kHost || !floats.first));
    if (floats.first) launch(floats);
    held_ += bytes;
    return std::exchange(next_, next_ + std::max(floats.count, 1));
  }

  // The slots since the last time that hold a fault. This is what waits.
  py::list read() {
    py::list faults;
    const bool starts_over = next_ >= kSlots / 2;
    for (auto& [device, rows] : gpus_) {
      if (!rows.busy.empty()) read_gpu(device, rows, faults);
    }
    if (starts_over) gpus_.clear(), next_ = 0;
    unread_ = next_, held_ = 0;
    return faults;
  }

 private:
  struct Rows {
    py::object tensor;
    int64_t* data;
    void* cleared_on;
    std::set<void*> ordered, busy;  // streams that follow the clearing, and that have unread scans
  };

  void launch([[maybe_unused]] const Floats& floats) {
    if constexpr (kWithCuda) {
      const Target target(floats.device);
      void* const stream = target.launch().stream;
      if (!gpus_.count(floats.device)) {
        const py::object zeros =
            target.zeros(floats.first, Shape().append(kSlots * 4), dtype_object(DType::kInt64));
        gpus_[floats.device] = {zeros, fresh_view(zeros).as<int64_t>(), stream, {stream}, {}};
      }
      Rows& rows = gpus_[floats.device];
      if (rows.ordered.insert(stream).second) cuda::wait({rows.cleared_on, nullptr, nullptr});
      rows.busy.insert(stream);
      ScanEffects effects = ScanEffects();
      effects.rows = rows.data + 4 * next_;
      cuda::scan(floats.tensors.list(), effects, target.launch());
    } else {
      throw Declined();
    }
  }

  void read_gpu([[maybe_unused]] int device, [[maybe_unused]] Rows& rows,
                [[maybe_unused]] py::list& faults) const {
    if constexpr (kWithCuda) {
      const OnDevice on(device);
      std::vector<int64_t> here(4 * (next_ - unread_));
      {
        const py::gil_scoped_release released;
        for (void* const stream : std::exchange(rows.busy, {})) {
          if (stream != on.launch().stream) cuda::wait({stream, nullptr, nullptr});
        }
        cuda::read_back(here.data(), rows.data + 4 * unread_, 8 * here.size(), on.launch());
      }
      for (int slot = unread_; slot < next_; ++slot) {
        if (here[4 * (slot - unread_) + kFinite]) faults.append(slot);
      }
    }
  }

  std::map<int, Rows> gpus_;
  int64_t memory_limit_, held_ = 0;
  int next_ = 0, unread_ = 0;
};

}  // namespace numguard::bindings
