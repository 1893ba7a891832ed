#include "bindings/target.h"

#include <pthread.h>
#include <pybind11/stl.h>

#include <cmath>
#include <map>

namespace numguard::bindings {
namespace {

// All of this is guarded by the GIL.
struct Gpu {
  cuda::State* state = nullptr;  // stays null if its kernels cannot run
  std::vector<int> free_sinks;
  int next_sink = 0, turn = 0;
  bool has_deferred = false;
};
std::map<int, Gpu> gpus;
bool is_logging = false;
std::vector<const char*> kernel_log;
// OpenMP hangs in a child whose parent has used it.
bool is_forked = false;

template <class T>
[[maybe_unused]] cuda::Counter* counters(T* address) {
  return reinterpret_cast<cuda::Counter*>(address);
}

}  // namespace

Probes::Probes(const Shape& shape) {
  for (int dim = 0; dim < shape.ndim; ++dim) plan_.add(job_.note.shape[dim] = shape.shape[dim]);
  job_.note.ndim = shape.ndim;
}

void Probes::add(const View& view) {
  const int k = job_.note.values++;
  plan_.broadcast(k, view), job_.data[k] = view.data, job_.stored[k] = view.dtype;
  job_.note.float_bits |= int64_t{is_float(view.dtype)} << k;
}

void Probes::add(int64_t number) { job_.constant[job_.note.values++] = number; }

void Probes::add(double number) {
  job_.note.float_bits |= int64_t{1} << job_.note.values;
  add(bit_cast<int64_t>(number));
}

cuda::DeferJob Probes::job() { return job_.loop = plan_.loop(), job_; }

OnDevice::OnDevice(int device) : device_(device) {
  if (is_logging) launch_.log = &kernel_log;
  if (device == kHost) return;
  if (!gpus.count(device)) {
    invoke(torch.open_device, py::int_(device));
    gpus[device];
  }
  decline_unless((state_ = gpus[device].state));
  if constexpr (kWithCuda) {
    if (is_emulated()) return;
    if (torch.table->current_stream(dlpack::kCuda, device, &launch_.stream) != 0)
      throw py::error_already_set();
    // This switches only if the device differs.
    py::object before = invoke(torch.exchange_device, py::int_(device));
    cuda::use_device(device);  // a thread of autograd's may not have a context yet
    if (as_integer(before) != device) before_ = std::move(before);
  }
}

OnDevice::~OnDevice() {
  if (before_ && !py::reinterpret_steal<py::object>(
                     PyObject_CallOneArg(torch.restore_device.ptr(), before_.ptr())))
    PyErr_WriteUnraisable(torch.restore_device.ptr());
}

void Target::log(const Call& call) {
  if (is_logging)
    kernel_log.push_back((call.backward ? call.op.backward_name : call.op.name).c_str());
}

Target::Target(int device, const Call* call) : OnDevice(device), call_(call) {
  if (call) log(*call);
  if constexpr (kWithCuda) {
    if (!on_gpu() || !call || call->quiet || call->mode == Mode::kReport) return;
    Gpu& gpu = gpus[device];
    if (call->mode == Mode::kFill) {
      launch_.counts = counters(state()->ledger + slot());
    } else if (call->mode == Mode::kDefer) {
      launch_.counts = counters(state()->deferring + (gpu.turn = (gpu.turn + 1) % cuda::kSinks));
    } else {
      if (cuda::is_capturing(launch_))
        call->op.python.attr("refuse_capture")(call->on_bad, call->name);
      wait_for_counts();
    }
  }
}

void Target::wait_for_counts() {
  if (!on_gpu()) return;
  Gpu& gpu = gpus[device()];
  if (gpu.free_sinks.empty()) {
    decline_unless(gpu.next_sink < cuda::kSinks);
    gpu.free_sinks.push_back(gpu.next_sink++);
  }
  sink_ = gpu.free_sinks.back(), gpu.free_sinks.pop_back();
  launch_.counts = counters(state()->waiting + sink_);
}

Target::~Target() {
  if (sink_ < 0) return;
  try {
    if (is_dirty_) take();  // an exception came between a launch and its counts
    gpus[device()].free_sinks.push_back(sink_);
  } catch (const std::runtime_error&) {
    // The sink may not be clear, so it is not used again. The first error is the one to report.
  }
}

int Target::slot() const {
  const Op& op = call_->op;
  if (PyObject* const known = PyDict_GetItem(op.slots.ptr(), call_->name.ptr()))
    return PyLong_AsLong(known);
  const py::object slot = op.python.attr("ledger_slot")(call_->name);
  const int64_t number = as_integer(slot);
  require(number >= 0 && number < kLedgerSlots, "a slot of the ledger");
  if (number > 0) op.slots[call_->name] = slot;
  return number;
}

int Target::prepare_cpu(int64_t elements) {
  if (is_logging) kernel_log.push_back(cpu::isa().name);
  return is_forked || elements < 2048 ? 1 : as_integer(invoke(torch.get_num_threads));
}

View Target::input(py::handle tensor) const {
  const View found = view(tensor);
  claim(found);
  return found;
}

View Target::output(py::handle tensor) const {
  if (!tensor) return View();
  const View found = fresh_view(tensor);
  if (!on_gpu()) cpu::prepare_fresh_memory(found.data, found.count * found.item_size);
  return found;
}

py::object Target::zeros(py::handle like, const Shape& shape, py::handle dtype) const {
  py::object tensor = new_empty(like, shape, dtype);
  clear(tensor, output(tensor));
  return tensor;
}

void Target::clear(py::handle tensor, const View& memory) const {
  const int64_t bytes = memory.count * memory.item_size;
  if (bytes == 0) return;
  if (!on_gpu()) {
    bytes > 1 << 16 ? void(tensor.attr("zero_")()) : void(memset(memory.data, 0, bytes));
  } else if constexpr (kWithCuda) {
    cuda::set_bytes(memory.data, 0, bytes, launch_);
  }
}

char* Target::scratch(py::handle like, int64_t bytes) {
  if (bytes == 0) return nullptr;
  // torch's allocator keeps the order of the stream, so an earlier one may be let go.
  scratch_ = new_empty(like, Shape().append(bytes), dtype_object(DType::kUInt8));
  return fresh_view(scratch_).data;
}

Counts Target::take() {
  if constexpr (kWithCuda) {
    if (sink_ >= 0 && std::exchange(is_dirty_, false)) {
      const cuda::Launch unlogged = {launch_.stream, nullptr, nullptr};
      const py::gil_scoped_release released;
      cuda::read_back(&counts_, launch_.counts, sizeof counts_, unlogged);
      // The sink's next user may be on another stream.
      if (counts_.total())
        cuda::set_bytes(launch_.counts, 0, sizeof counts_, unlogged), cuda::wait(unlogged);
    }
  }
  return std::exchange(counts_, {});
}

void Target::defer([[maybe_unused]] cuda::DeferJob job, [[maybe_unused]] bool counts_as_repair) {
  if constexpr (kWithCuda) {
    job.note.op = call_->op.number, job.note.slot = slot();
    job.slot = counts_as_repair ? counters(state()->ledger + job.note.slot) : nullptr;
    gpus[device()].has_deferred = true;
    cuda::defer(job, &state()->deferred, launch_);
  }
}

void read_fill(const Call& call, py::handle fill, py::handle tensor, const View& view,
               char (&pattern)[16]) {
  std::fill_n(pattern, 16, 0);
  const bool is_plain = PyFloat_CheckExact(fill.ptr()) || (is_number(fill) && view.is_real_float());
  const double number = is_plain ? PyFloat_AsDouble(fill.ptr()) : 1;
  if (PyErr_Occurred()) throw py::error_already_set();
  if (bit_cast<int64_t>(number) == 0 && view.dtype != DType::kFloat8E8M0) return;
  if (is_plain && view.is_real_float() &&
      !(std::abs(number) > range_of<double>(view.dtype).largest && is_finite(number))) {
    store_number(pattern, view.dtype, number);
  } else {
    const py::object value = call.op.python.attr("fill_on_host")(fill, tensor);
    memcpy(pattern, fresh_view(value).data, view.item_size);
  }
  for (int i = view.item_size; i < 16; i += view.item_size)
    memcpy(pattern + i, pattern, view.item_size);
}

namespace {

#ifdef NG_WITH_CUDA
// The caller has waited for the whole device.
py::object take_deferred(int device) {
  if (!gpus[device].has_deferred) return py::none();
  const OnDevice on(device);
  const auto kept = std::make_unique<cuda::Deferred>();
  cuda::Deferred* const there = &on.state()->deferred;
  cuda::read_back(kept.get(), there, offsetof(cuda::Deferred, rows), on.launch());
  if (!kept->is_kept) return py::none();
  if (kept->bad_rows)
    cuda::read_back(kept->rows, there->rows, kept->bad_rows * sizeof(Finding), on.launch());
  cuda::set_bytes(there, 0, sizeof kept->is_kept, on.launch()), cuda::wait(on.launch());
  const cuda::Note& note = kept->note;
  py::list values, rows;
  for (int k = 0; k < note.values; ++k)
    note.float_bits >> k & 1 ? values.append(bit_cast<double>(kept->values[k]))
                             : values.append(kept->values[k]);
  for (const Finding* row = kept->rows; row < kept->rows + kept->bad_rows; ++row)
    rows.append(
        py::make_tuple(row->place, row->count[0], row->count[1], row->count[2], row->first));
  const Counts& counts = kept->counts;
  return py::make_tuple(note.op, note.slot, Shape(counts.of, counts.of + kReasons).as_tuple(),
                        Shape(note.shape, note.shape + note.ndim).as_tuple(),
                        counts.first_position(), values, note.ticket, rows);
}

void define_gpus(py::module_& module) {
  module.def("cuda_prepare", [](int device) {
    cuda::use_device(device);
    cuda::State* const state = cuda::prepare_device();
    gpus[device].state = state;
  });
  module.def("add_counts", [](py::handle counts, py::handle find_slot) {
    return unless_declined([&] {
      const View numbers = view(counts);
      decline_unless(numbers.device != kHost);
      const OnDevice on(numbers.device);
      const int64_t slot = as_integer(invoke(find_slot));
      require(numbers.dtype == DType::kInt64 && numbers.count == kReasons &&
                  numbers.is_contiguous() && slot >= 0 && slot < kLedgerSlots,
              "a counter for each reason");
      cuda::add_counts(counters(numbers.data),
                       {on.launch().stream, counters(on.state()->ledger + slot), on.launch().log});
      return py::bool_(true);
    });
  });
  module.def("read_ledger", [](int device) {
    const OnDevice on(device);
    std::vector<Counts> slots(kLedgerSlots);
    cuda::read_back(slots.data(), on.state()->ledger, sizeof(Counts) * kLedgerSlots, on.launch());
    py::dict found;
    for (int slot = 0; slot < kLedgerSlots; ++slot) {
      if (slots[slot].total())
        found[py::int_(slot)] = Shape(slots[slot].of, slots[slot].of + kReasons).as_tuple();
    }
    return found;
  });
  module.def("has_deferred",
             [](int device) { return gpus.count(device) && gpus[device].has_deferred; });
  module.def("take_deferred", take_deferred);
  module.def("flag_deferred", [](py::handle flag) {
    const View cell = view(flag);
    require(cell.device != kHost && cell.count == 1 && cell.dtype == DType::kFloat32,
            "a flag of one element");
    const OnDevice on(cell.device);
    cuda::flag_deferred(&on.state()->deferred, cell.as<float>(), on.launch());
  });
}
#endif

}  // namespace

void define_devices(py::module_& module) {
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  module.def("cpu_isa", [] { return cpu::isa().name; });
  module.def("set_cpu_isa", cpu::use_isa);
  module.def("cpu_isas", [] {
    std::vector<std::string> names;
    for (const cpu::Isa* isa : cpu::supported_isas()) names.push_back(isa->name);
    return names;
  });
  // Returns the ops that ran since the last call, each followed by its kernels.
  module.def("log_kernels", [](bool on) { return is_logging = on, std::exchange(kernel_log, {}); });
  module.attr("OPENMP") = static_cast<bool>(NG_OPENMP);
  module.attr("CUDA_ARCHS") = NG_CUDA_ARCHS;
#ifdef NG_CUDA_VERSION
  module.attr("CUDA_VERSION") = NG_CUDA_VERSION;
#else
  module.attr("CUDA_VERSION") = "";
#endif
  module.attr("LEDGER_SLOTS") = kLedgerSlots;
  if constexpr (kCanEmulate) module.def("emulate", [] { emulates = true; });
#ifdef NG_WITH_CUDA
  define_gpus(module);
#endif
}

}  // namespace numguard::bindings
