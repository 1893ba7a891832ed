// check_finite_, all_finite and clip_grad_norm_. What they look at is among their options, since
// autograd never follows it. Tensors on the CPU may stand beside those of one GPU, with no wait.
#include <cmath>
#include <deque>
#include <unordered_map>

#include "bindings/found.h"

namespace numguard::bindings {
namespace {

// The outlines of deferred checks, so that a fault can be named when it is collected. A loop that
// checks the same names and shapes needs one. The oldest go first, but never a captured one.
class Outlines {
 public:
  int64_t keep(const std::shared_ptr<const Outline>& outline, bool forever) {
    const int64_t ticket = outline->fingerprint();
    const auto [place, is_new] = kept_.try_emplace(ticket, outline, forever);
    place->second.second |= forever;
    if (is_new) order_.push_back(ticket), nodes_ += cost(*outline);
    for (; nodes_ > kMostNodes && order_.size() > 1; order_.pop_front()) {
      const auto oldest = kept_.find(order_.front());
      nodes_ -= cost(*oldest->second.first);
      if (!oldest->second.second) kept_.erase(oldest);
    }
    return ticket;
  }

  py::object find(int64_t ticket) const {
    const auto found = kept_.find(ticket);
    return found == kept_.end() ? py::none() : py::cast(Scan{found->second.first, {}});
  }

 private:
  static constexpr size_t kMostNodes = 1 << 20;
  static size_t cost(const Outline& outline) { return outline.nodes.size() + 8; }

  std::unordered_map<int64_t, std::pair<std::shared_ptr<const Outline>, bool>> kept_;
  std::deque<int64_t> order_;
  size_t nodes_ = 0;
};
Outlines& outlines = *new Outlines;  // never destroyed, since it holds Python objects

View optional_flag(py::handle flag) {
  if (flag.is_none()) return View();
  const View found = view(flag);
  decline_unless(found.count == 1 && found.dtype == DType::kFloat32 && found.parts == 1);
  return found;
}

void scan_on_gpu([[maybe_unused]] Target& target, [[maybe_unused]] const Tensors& tensors,
                 [[maybe_unused]] const ScanEffects& effects) {
  if constexpr (kWithCuda)
    target.mark_dirty(), cuda::scan(tensors.list(), effects, target.launch());
}

// Returns how many elements are known to be bad.
int64_t check_on_gpu(const Call& call, Target& target, const Walk& walk, ScanEffects effects,
                     Scan& scan) {
  const auto keep_rows = [&] {
    scan.rows = target.zeros(walk.gpu_tensor, Shape().append(scan.outline->nodes.size()).append(4),
                             dtype_object(DType::kInt64));
    scan.stream = target.launch().stream, effects.rows = fresh_view(scan.rows).as<int64_t>();
  };
  if (!call.waits()) keep_rows();
  scan_on_gpu(target, walk.on_gpu, effects);
  if constexpr (kWithCuda) {
    if (target.defers()) {
      cuda::DeferJob job = Probes(Shape()).job();
      job.rows = effects.rows, job.row_count = scan.outline->nodes.size();
      job.note.ticket = outlines.keep(scan.outline, cuda::is_capturing(target.launch()));
      target.defer(job, false);
    }
  }
  const int64_t faults = target.take().total();
  if (faults) {  // a healthy call that waits needs no rows, so only now are they made
    effects = ScanEffects(), keep_rows();
    scan_on_gpu(target, walk.on_gpu, effects);
  }
  return faults;
}

// Options: what to check, names, fill, found_inf and inv_scale. Returns `(how many were checked, a
// Scan or None if all is known to be finite, how many elements are known to be bad)`.
Result check_finite(Call& call) {
  const bool fills = call.mode == Mode::kFill;
  const View found_inf = optional_flag(call.option(3)), factor = optional_flag(call.option(4));
  Walk walk(call.option(0), call.option(1), fills || factor.data);
  ScanEffects effects = ScanEffects();
  effects.fills = fills, effects.fill = as_number(call.option(2));
  for (const Tensors* tensors : {&walk.on_host, &walk.on_gpu}) {
    for (const ScanTensor& each : tensors->all())
      decline_unless(!fills || std::abs(effects.fill) <= range_of<double>(each.dtype).largest);
  }
  if (factor.data && factor.device == kHost) {
    effects.number = at<float>(factor.data);
  } else if (factor.data) {
    decline_unless(walk.on_host.empty() && factor.device == walk.gpu);
    effects.factor = factor.data, effects.factor_dtype = factor.dtype;
  }
  decline_unless(!(factor.data && walk.has_numbers) &&
                 (!found_inf.data || walk.on_gpu.empty() || found_inf.device == walk.gpu));
  Target target(walk.on_gpu.empty() ? kHost : walk.gpu, &call);

  Scan scan = {nullptr, walk.on_host.scan_on_cpu(effects)};
  int64_t faults = 0;
  for (Finding& each : scan.on_host) {
    // Asking only the bad tensors about a pending negation keeps it off the common path.
    if (is_negated(walk.tensor_at(each.place)))
      std::swap(each.count[kPositiveInfinity], each.count[kNegativeInfinity]);
    faults += each.count[kNaN] + each.count[kPositiveInfinity] + each.count[kNegativeInfinity];
  }
  if (faults && found_inf.data) call.option(3).attr("fill_")(1.0);
  const int64_t checked = walk.outline.checked;
  if (faults || target.on_gpu())
    scan.outline = std::make_shared<const Outline>(std::move(walk.outline));
  if (target.on_gpu()) {
    effects.found_inf = found_inf.as<float>();
    faults += check_on_gpu(call, target, walk, effects, scan);
  }
  if (fills || factor.data) walk.bump_versions();
  if (found_inf.data) invoke(torch.increment_version, py::make_tuple(call.option(3)));
  const bool is_clean = scan.on_host.empty() && scan.rows.is_none();
  return {py::make_tuple(checked, is_clean ? py::none() : py::cast(std::move(scan)),
                         call.quiet ? 0 : faults)};
}

Result all_finite(Call& call) {
  const Walk walk(call.option(0), Py_None, false);
  const py::handle like = walk.gpu_tensor ? walk.gpu_tensor : walk.host_tensor;
  decline_unless(bool(like));
  Target target(walk.gpu, &call);
  const py::object verdict = new_empty(like, Shape(), dtype_object(DType::kBool));
  ScanEffects effects = ScanEffects();
  const bool is_finite = walk.on_host.scan_on_cpu(effects).empty();
  effects.verdict = fresh_view(verdict).as<bool>();
  if (!target.on_gpu()) {
    *effects.verdict = is_finite;
  } else if constexpr (kWithCuda) {
    cuda::set_bytes(effects.verdict, is_finite, 1, target.launch());
    scan_on_gpu(target, walk.on_gpu, effects);
  }
  return {verdict};
}

// Real tensors of one device.
struct NormTensors {
  Tensors tensors;
  std::vector<py::object> alive;
  int device = kHost;
  bool has_doubles = false;

  void add(py::object tensor, bool writes) {
    const View view = raw_view(tensor);
    decline_unless(view.is_real_float() && (alive.empty() || view.device == device));
    device = view.device, has_doubles |= view.dtype == DType::kFloat64;
    if (view.count) writes ? tensors.add_for_writing(tensor, view, 0, false) : tensors.add(view, 0);
    alive.push_back(std::move(tensor));
  }

  // With a finite `max_norm`, clips to it.
  py::object measure(const Call* call, double power, DType dtype, double max_norm) {
    decline_unless(!alive.empty() && (power == 1 || power == 2 || power == kInfinity));
    tensors.decline_overlap();
    const Order order = power == 2 ? Order::kTwo : power == 1 ? Order::kOne : Order::kMax;
    Target target(device, call);
    const py::object norm = new_empty(alive[0], Shape(), dtype_object(dtype));
    const Clipping clipping = {max_norm, fresh_view(norm).data, dtype};
    ScanEffects effects = ScanEffects();
    effects.only_scales = true;
    if (!target.on_gpu()) {
      effects.number = Target::on_cpu(tensors.elements(), [&](int threads) {
        return clipping.finish(cpu::total_norm(tensors.list(), order, threads), order);
      });
      if (effects.number == 1) return norm;
      tensors.scan_on_cpu(effects);
    } else if constexpr (kWithCuda) {
      char* const scratch = target.scratch(norm, cuda::kNormScratchBytes);
      cuda::total_norm(tensors.list(), order, clipping, scratch, target.launch());
      if (!is_finite(max_norm)) return norm;
      effects.factor = scratch, effects.factor_dtype = DType::kFloat64;
      scan_on_gpu(target, tensors, effects);
    }
    py::tuple all(alive.size());
    for (size_t i = 0; i < alive.size(); ++i) all[i] = alive[i];
    invoke(torch.increment_version, all);
    return norm;
  }
};

// Options: a list of parameters, max_norm and norm_type.
Result clip(Call& call) {
  const double max_norm = as_number(call.option(1));
  decline_unless(max_norm >= 0 && PyList_CheckExact(call.option(0).ptr()));
  NormTensors gradients;
  for (const py::handle parameter : call.option(0)) {
    decline_unless(is_plain_tensor(parameter));
    if (py::object gradient = attribute(parameter, NG_NAME("grad")); !gradient.is_none())
      gradients.add(std::move(gradient), true);
  }
  return {gradients.measure(&call, as_number(call.option(2)),
                            gradients.has_doubles ? DType::kFloat64 : DType::kFloat32, max_norm)};
}

py::object total_norm(const py::list& list, double power) {
  return unless_declined([&] {
    NormTensors tensors;
    for (const py::handle tensor : list) tensors.add(share(tensor), false);
    return tensors.measure(nullptr, power, DType::kFloat64, kInfinity);
  });
}

// Multiplies each tensor in place by a 0-dim one. Returns True, or None if it declines.
py::object scale(const py::list& list, py::handle factor) {
  return unless_declined([&] {
    NormTensors all;
    for (const py::handle tensor : list) all.add(share(tensor), true);
    all.tensors.decline_overlap();
    Target target(all.device);
    const View number = target.input(factor);
    decline_unless(number.count == 1 && number.is_real_float());
    ScanEffects effects = ScanEffects();
    effects.factor = number.data, effects.factor_dtype = number.dtype, effects.only_scales = true;
    target.on_gpu() ? scan_on_gpu(target, all.tensors, effects)
                    : void(all.tensors.scan_on_cpu(effects));
    return py::bool_(true);
  });
}

}  // namespace

const Family kCheckFinite = {"check_finite", 5, check_finite, nullptr, {}};
const Family kAllFinite = {"all_finite", 1, all_finite, nullptr, {}};
const Family kClip = {"clip", 3, clip, nullptr, {}};

void define_finite(py::module_& module) {
  py::class_<Scan>(module, "Scan", py::module_local())
      .def("findings", &Scan::findings)
      .def("describe", [](const Scan& scan, size_t place) { return scan.outline->describe(place); })
      .def_property_readonly("checked", [](const Scan& scan) { return scan.outline->checked; })
      .def_property_readonly("is_all_on_gpu", [](const Scan& scan) { return scan.on_host.empty(); })
      .def_readonly("rows", &Scan::rows);
  module.def("deferred_scan", [](int64_t ticket) { return outlines.find(ticket); });
  module.def("total_norm", total_norm);
  module.def("scale", scale);
}

}  // namespace numguard::bindings
