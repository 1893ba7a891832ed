#include "bindings/target.h"

#include <pybind11/stl.h>

#include <map>

namespace numguard::bindings {
namespace {

// A build for the CUDA emulator runs its "GPU" on CPU tensors.
#ifdef NG_GPU_IS_HOST
constexpr bool kGpuIsHost = true;
#else
constexpr bool kGpuIsHost = false;
#endif

std::map<int, cuda::Counter*> ledgers;  // by device; guarded by the GIL

[[maybe_unused]] cuda::Counter* counters(const View& view) {
  require(view.dtype == DType::kInt64 && view.count == kReasons && view.is_contiguous(),
          "a counter for each reason");
  return view.as<cuda::Counter>();
}

}  // namespace

Target::Target(py::handle where) {
  if (PyLong_Check(where.ptr())) {
    threads_ = where.cast<int>();
    return;
  }
  require(kWithCuda, "a build with CUDA");
#ifdef NG_WITH_CUDA
  const auto [device, sink] = where.cast<std::pair<int, py::object>>();
  device_ = device;
  // A thread of autograd's may not have a context yet.
  cuda::use_device(device);
  launch_.stream = kGpuIsHost ? nullptr : current_stream(device);
  if (py::isinstance<py::int_>(sink)) {
    const int slot = sink.cast<int>();
    require(slot >= 0 && slot < kLedgerSlots, "a slot of the ledger");
    launch_.counts = ledgers.at(device) + slot * kReasons;
  } else if (!sink.is_none()) {
    launch_.counts = counters(input(sink));
  }
#endif
}

void Target::claim(const View& view) const {
  if (view.device != (kGpuIsHost ? kHost : device_)) throw_unreadable();
}

View Target::input(py::handle tensor) const {
  const View found = view(tensor);
  claim(found);
  return found;
}

View Target::optional(py::handle tensor) const { return tensor.is_none() ? View() : input(tensor); }

View Target::output(py::handle tensor) const {
  if (tensor.is_none()) return View();
  const View found = raw_view(tensor);
  claim(found);
  if (!on_gpu()) cpu::prepare_fresh_memory(found.data, found.count * found.item_size);
  return found;
}

py::object Target::to_python(const Counts& counts) {
  if (std::all_of(counts.of, counts.of + kReasons, [](int64_t count) { return count == 0; }))
    return py::none();
  return py::cast(std::vector<int64_t>(counts.of, counts.of + kReasons));
}

void read_fill(py::handle fill, int item_size, char (&pattern)[16]) {
  std::fill_n(pattern, 16, 0);
  if (fill.is_none()) return;
  const View value = view(fill);
  require(value.device == kHost && value.count == 1 && value.item_size == item_size,
          "one fill value");
  for (int i = 0; i < 16; i += item_size) memcpy(pattern + i, value.data, item_size);
}

void define_devices(py::module_& module) {
  module.def("cpu_isa", [] { return cpu::isa().name; });
  module.def("set_cpu_isa", cpu::use_isa);
  module.def("cpu_isas", [] {
    std::vector<std::string> names;
    for (const cpu::Isa* isa : cpu::supported_isas()) names.push_back(isa->name);
    return names;
  });
  module.attr("OPENMP") = static_cast<bool>(NG_OPENMP);
  module.attr("CUDA_ARCHS") = NG_CUDA_ARCHS;
  module.attr("LEDGER_SLOTS") = kLedgerSlots;
#ifdef NG_WITH_CUDA
  module.def("cuda_prepare", [](int device) {
    cuda::use_device(device);
    ledgers[device] = cuda::prepare_device();
  });
  module.def("add_counts", [](py::handle where, py::handle counts) {
    const Target target(where);
    cuda::add_counts(counters(target.input(counts)), target.launch());
  });
  module.def("cuda_read_ledger", [](int device) {
    cuda::use_device(device);
    return cuda::read_ledger(ledgers.at(device));
  });
#endif
}

}  // namespace numguard::bindings
