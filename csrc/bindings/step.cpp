// The fused parts of StepGuard.step. See numguard/training/guard/fused_step.py.
#include "bindings/buffers.h"
#include "bindings/found.h"

namespace numguard::bindings {
namespace {

py::handle item_of(py::handle sequence, int place) {
  return PySequence_Fast_GET_ITEM(sequence.ptr(), place);
}

template <class T>
T* one_number(const Target& target, py::handle tensor, DType dtype) {
  const View number = target.input(tensor);
  decline_unless(number.count == 1 && number.dtype == dtype && number.parts == 1);
  return number.as<T>();
}

// Everything that a step checks, as one list on one device.
class StepList {
 public:
  Outline outline;
  Tensors tensors;
  std::vector<py::object> gradients;
  double level_on_host = 0;
  int device = kHost;
  bool has_doubles = false, has_halves = false, optimizer_unscales = false;

  int size() const { return outline.nodes.size(); }

  void reserve(size_t count) {
    outline.nodes.reserve(count), outline.sizes.reserve(4 * count);
    tensors.reserve(count), gradients.reserve(count);
  }

  void add_terms(py::handle terms) {
    for (const py::handle term : terms) {
      const py::handle value = item_of(term, 1);
      if (is_number(value)) {
        level_on_host += as_number(value), ++outline.checked;
        decline_unless(is_finite(level_on_host));
      } else {
        add(item_of(term, 0), view(value), false);
      }
    }
  }

  void add_buffers(const Buffers& buffers) {
    for (const Buffers::Entry& entry : buffers.entries())
      entry.is_checked ? add(entry.name, entry.view, false) : claim(entry.view);
  }

  // Each group is `(names, gradients, whether its optimizer squares them, whether it unscales
  // them)`. Any gradient may be None.
  void add_gradients(py::handle groups, bool writes) {
    for (const py::handle group : groups) {
      const py::handle names = item_of(group, 0), all = item_of(group, 1);
      const GradientUse use = {as_flag(item_of(group, 2)), as_flag(item_of(group, 3))};
      optimizer_unscales |= use.unscales;
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(all.ptr()); ++i) {
        const py::handle gradient = item_of(all, i);
        if (gradient.is_none()) continue;
        const View found = raw_view(gradient);  // a pending negation changes no verdict
        add(item_of(names, i), found, writes), has_halves |= found.dtype == DType::kFloat16;
        if (found.count) tensors.set_last_use(use);
        gradients.push_back(share(gradient)), has_doubles |= found.dtype == DType::kFloat64;
      }
    }
  }

 private:
  void claim(const View& view) {
    decline_unless(!std::exchange(has_device_, true) || view.device == device);
    device = view.device;
  }

  void add(py::handle name, const View& view, bool writes) {
    decline_unless(view.is_real_float());
    claim(view);
    const int place = size();
    outline.nodes.push_back({share(name), -1, place});
    outline.note_layout(place, view), ++outline.checked;
    if (view.count == 0) return;
    writes ? tensors.add_unshared(view, place) : tensors.add(view, place);
  }

  bool has_device_ = false;
};

// One zeroed float32 tensor holds the table, the outcome, on a GPU the findings by tensor, and
// which tensors are huge.
struct Layout {
  int64_t outcome, rows, contents, huge, end;  // in bytes

  Layout(int ranks, int places, bool on_gpu) {
    const int findings = on_gpu ? places : 0;
    outcome = ceil_div(4 * ranks * kColumns, 16) * 16, rows = outcome + sizeof(StepOutcome);
    contents = rows + 32 * findings, huge = contents + sizeof(Contents) * findings;
    end = huge + places;
  }
};

// A step between its check and its end.
class CheckedStep {
 public:
  py::object memory, scan = py::none(), norm = py::none();
  int64_t checked, outcome_at;
  int64_t huge_at;  // in bytes: a bool for each place of the scan

  // `scaling` is None or `(scale, min_scale)`, and `limits` None
  // or those of the loss and of the gradient norm.
  CheckedStep(const Buffers& buffers, py::handle terms, py::handle as_they_are,
              py::handle to_unscale, int rank, int ranks, unsigned raised, py::handle scaling,
              py::handle limits, py::handle max_norm)
      : ranks_(ranks) {
    decline_unless(is_plain_eager());
    CheckJob job = {};
    job.raised = raised, job.finds_spikes = !limits.is_none();
    job.measures_norm = job.finds_spikes || !max_norm.is_none();
    list_.reserve(2 * buffers.entries().size() + 64);
    list_.add_terms(terms), job.first_buffer = list_.size();
    list_.add_buffers(buffers), job.first_gradient = list_.size();
    // A gradient that two optimizers share must count once, and writes are declined if they
    // overlap.
    list_.add_gradients(as_they_are, job.measures_norm), job.first_scaled = list_.size();
    list_.add_gradients(to_unscale, true), job.places = list_.size();
    list_.tensors.decline_overlap();
    decline_unless(!list_.gradients.empty() && (scaling.is_none() || !list_.has_halves));

    Target target(list_.device);
    if (!scaling.is_none()) {
      job.scale = one_number<float>(target, item_of(scaling, 0), DType::kFloat32);
      job.min_scale = as_number(item_of(scaling, 1));
    }
    require(rank >= 0 && rank < ranks &&
                (job.scale || (job.first_scaled == job.places && !list_.optimizer_unscales)),
            "a rank, and a scale to unscale by");
    if (job.finds_spikes) {
      job.loss_limit = as_number(item_of(limits, 0)),
      job.norm_limit = as_number(item_of(limits, 1));
      job.level_on_host = list_.level_on_host;
    }
    const py::handle like = list_.gradients[0];
    if (!max_norm.is_none()) {
      const DType dtype = list_.has_doubles ? DType::kFloat64 : DType::kFloat32;
      norm = new_empty(like, Shape(), dtype_object(dtype));
      job.clipping = {as_number(max_norm), fresh_view(norm).data, dtype};
    }
    const Layout layout(ranks, job.places, target.on_gpu());
    memory =
        target.zeros(like, Shape().append(ceil_div(layout.end, 4)), dtype_object(DType::kFloat32));
    start_ = fresh_view(memory).data, outcome_at = layout.outcome / 4;
    job.row = reinterpret_cast<float*>(start_) + rank * kColumns, job.outcome = outcome();
    job.huge = reinterpret_cast<bool*>(start_ + layout.huge), huge_at = layout.huge;
    checked = list_.outline.checked;
    run(target, job, layout);
    if (job.first_scaled < job.places) bump_versions();
  }

  // Decides from the shared table, keeps or restores the buffers, and moves the loss scale by
  // `rule`, which is None or `(scale, good steps, growth, backoff, growth interval, min_scale)`.
  void settle(Buffers& buffers, py::handle rule) const {
    const Target target(list_.device);
    SettleJob job = {};
    job.table = reinterpret_cast<float*>(start_), job.ranks = ranks_, job.outcome = outcome();
    if (!rule.is_none()) {
      job.scale = one_number<float>(target, item_of(rule, 0), DType::kFloat32);
      job.good_steps = one_number<int32_t>(target, item_of(rule, 1), DType::kInt32);
      job.growth = item_of(rule, 2).cast<double>(), job.backoff = item_of(rule, 3).cast<double>();
      job.growth_interval = std::min<double>(item_of(rule, 4).cast<double>(), INT32_MAX);
      job.min_scale = item_of(rule, 5).cast<double>();
    }
    if (!target.on_gpu()) {
      cpu::settle(job, buffers.pairs());
    } else if constexpr (kWithCuda) {
      cuda::settle(job, buffers.pairs(), target.launch());
    }
    buffers.note_writes();
  }

  // A factor of 1 reads nothing.
  void clip() const {
    const Target target(list_.device);
    ScanEffects effects = ScanEffects();
    effects.factor = reinterpret_cast<char*>(&outcome()->clip_factor);
    effects.factor_dtype = DType::kFloat64, effects.only_scales = true;
    const TensorList gradients = list_.tensors.list().part(first_gradient_, INT32_MAX);
    if (!target.on_gpu()) {
      if (effects.scale() == 1) return;
      Target::on_cpu(list_.tensors.elements(),
                     [&](int threads) { return cpu::scan(gradients, effects, threads); });
    } else if constexpr (kWithCuda) {
      cuda::scan(gradients, effects, target.launch());
    }
    bump_versions();
  }

 private:
  StepOutcome* outcome() const { return reinterpret_cast<StepOutcome*>(start_ + 4 * outcome_at); }

  void run(Target& target, const CheckJob& job, [[maybe_unused]] const Layout& layout) {
    const TensorList list = list_.tensors.list();
    first_gradient_ = job.first_gradient;
    Scan found;
    if (!target.on_gpu()) {
      found.on_host = Target::on_cpu(list_.tensors.elements(), [&](int threads) {
        return cpu::check_step(list, job, threads);
      });
      if (found.on_host.empty() && !job.row[kHuge]) return;
    } else if constexpr (kWithCuda) {
      const int64_t sums = job.measures_norm ? cuda::count_tiles(list) : 0;
      const cuda::StepMemory parts = {
          reinterpret_cast<int64_t*>(start_ + layout.rows),
          reinterpret_cast<Contents*>(start_ + layout.contents),
          reinterpret_cast<StepSums*>(target.scratch(memory, sums * sizeof(StepSums)))};
      cuda::check_step(list, job, parts, &target.state()->deferred, target.launch());
      found.rows = memory, found.rows_offset = layout.rows, found.stream = target.launch().stream;
    }
    found.outline = std::make_shared<const Outline>(std::move(list_.outline));
    scan = py::cast(std::move(found));
  }

  void bump_versions() const {
    py::tuple all(list_.gradients.size());
    for (size_t i = 0; i < list_.gradients.size(); ++i) all[i] = list_.gradients[i];
    invoke(torch.increment_version, all);
  }

  StepList list_;
  int ranks_, first_gradient_ = 0;
  char* start_;
};

}  // namespace

void define_step(py::module_& module) {
  py::class_<CheckedStep>(module, "CheckedStep", py::module_local())
      .def("settle",
           [](const CheckedStep& step, Buffers& buffers, py::handle rule) {
             return unless_declined([&] { return step.settle(buffers, rule), py::bool_(true); });
           })
      .def("clip", &CheckedStep::clip)
      .def_readonly("memory", &CheckedStep::memory)
      .def_readonly("scan", &CheckedStep::scan)
      .def_readonly("norm", &CheckedStep::norm)
      .def_readonly("checked", &CheckedStep::checked)
      .def_readonly("huge_at", &CheckedStep::huge_at)
      .def_readonly("outcome_at", &CheckedStep::outcome_at);
  py::class_<Buffers>(module, "Buffers", py::module_local())
      .def("check",
           [](const Buffers& buffers, py::handle terms, py::handle as_they_are,
              py::handle to_unscale, int rank, int ranks, unsigned raised, py::handle scaling,
              py::handle limits, py::handle max_norm) {
             return unless_declined([&] {
               return py::cast(CheckedStep(buffers, terms, as_they_are, to_unscale, rank, ranks,
                                           raised, scaling, limits, max_norm));
             });
           })
      .def("is_current",
           [](const Buffers& buffers) {
             return unless_declined([&] { return py::bool_(buffers.is_current()); });
           })
      .def(
          "written",
          [](const Buffers& buffers) { return unless_declined([&] { return buffers.written(); }); })
      .def("has_same_members",
           [](const Buffers& buffers) {
             return unless_declined([&] { return py::bool_(buffers.has_same_members()); });
           })
      .def("note_writes", &Buffers::note_writes);
  module.def("buffers", [](const py::list& tables, const py::list& entries) {
    return unless_declined([&] { return py::cast(Buffers(tables, entries)); });
  });
  module.attr("STEP_COLUMNS") = int{kColumns};
}

}  // namespace numguard::bindings
