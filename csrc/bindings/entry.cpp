// What every entry does around its family's work: modes, arguments and autograd. See Note
// [Entries].
#include "bindings/call.h"

namespace numguard::bindings {
namespace {

constexpr int kHead = 3;  // on_bad, return_mask and name

bool read_mode(Call& call) {
  bool known = call.quiet;
  for (const py::handle mode : py::reinterpret_borrow<py::tuple>(call.op.modes))
    known = known || is_text(call.on_bad, mode.ptr());
  const auto is = [&](PyObject* name) { return is_text(call.on_bad, name); };
  if (!known || is(NG_NAME("fill"))) return known;
  call.mode = is(NG_NAME("raise"))    ? Mode::kRaise
              : is(NG_NAME("report")) ? Mode::kReport
              : is(NG_NAME("defer"))  ? Mode::kDefer
              : is(NG_NAME("warn"))   ? Mode::kWarn
                                      : Mode::kFill;
  call.clips = call.mode == Mode::kFill && is(NG_NAME("clip"));
  return true;
}

// Returns false for what is plainly not for the kernels, which spares an exception.
bool read_arguments(Call& call, PyObject* const* arguments, Py_ssize_t count) {
  call.inputs = count - kHead - call.op.family->options;
  if (call.inputs < 0 || count - kHead > kMostArguments || !PyBool_Check(arguments[1]))
    return false;
  call.on_bad = arguments[0], call.with_mask = arguments[1] == Py_True, call.name = arguments[2];
  call.quiet = call.name.ptr() == Py_Ellipsis;
  if (!call.quiet && !call.name.is_none() && !PyUnicode_CheckExact(call.name.ptr())) return false;
  std::copy(arguments + kHead, arguments + count, call.arguments);
  for (int k = 0; k < call.inputs; ++k) {
    const py::handle x = call.input(k);
    if (!is_plain_tensor(x) && !x.is_none() && !is_number(x) && !is_sequence(x)) return false;
  }
  if (!read_mode(call)) return false;
  if (call.quiet || PyList_GET_SIZE(torch.switched.ptr()) == 0) return true;
  const auto [strict, muted] = invoke(torch.read_switches).cast<std::pair<bool, bool>>();
  // A finite check repairs only when it fills. Backward keeps the mode that forward had.
  const bool repairs = call.op.family != &kCheckFinite || call.mode == Mode::kFill;
  if (strict && repairs && !call.backward && !muted)
    call.mode = Mode::kRaise, call.on_bad = NG_NAME("raise");
  call.quiet = muted;
  return true;
}

// A list may change before backward reads it.
py::object frozen(py::handle object) {
  if (!is_sequence(object)) return share(object);
  py::tuple items(py::len(object));
  for (size_t i = 0; i < items.size(); ++i)
    items[i] = frozen(PySequence_Fast_GET_ITEM(object.ptr(), i));
  return std::move(items);
}

// Gives a result that is already computed its place in the graph. The function's last argument is
// `(result, tensors to save, state)`, and the state is `(arguments without tensors, wanted, shape,
// number of inputs)`.
py::object record(const Call& call, const py::object& value) {
  const int extras = call.computed ? PyTuple_GET_SIZE(call.computed.ptr()) : 0;
  const py::tuple arguments = call.packed(), saved(call.inputs + extras);
  for (int k = 0; k < extras; ++k)
    saved[call.inputs + k] = py::handle(PyTuple_GET_ITEM(call.computed.ptr(), k));
  const int first = arguments.size() - call.inputs;
  PyObject* stack[kMostArguments + 1];
  for (int k = 0; k < call.inputs; ++k) {
    const py::handle x = call.input(k), keep = k == 0 && call.kept ? call.kept : x;
    stack[k] = x.ptr();
    saved[k] = is_plain_tensor(keep) && (k != 1 || call.keeps_source) ? keep : py::none();
    arguments[first + k] = is_plain_tensor(x) ? py::none() : frozen(x);
  }
  const py::handle shape =
      call.kept && !is_plain_tensor(call.kept) ? py::handle(call.kept) : Py_None;
  const py::tuple last =
      py::make_tuple(value, saved, py::make_tuple(arguments, call.wanted, shape, call.inputs));
  stack[call.inputs] = last.ptr();
  return own(PyObject_Vectorcall(call.op.apply.ptr(), stack, call.inputs + 1, nullptr));
}

py::object deliver(const Call& call, Result result) {
  return call.with_mask ? py::make_tuple(result.value, result.mask) : std::move(result.value);
}

py::object eager(const Op& op, PyObject* const* arguments, Py_ssize_t count) {
  Call call(op);
  call.is_eager = true;
  if (!read_arguments(call, arguments, count) || !is_plain_eager()) return py::none();
  const WithoutFunctionModes unobserved;
  for (int k = 0; k < call.inputs; ++k)
    call.wanted |= (is_plain_tensor(call.input(k)) && requires_grad(call.input(k))) << k;
  if (call.wanted && !ask(torch.is_grad_enabled)) call.wanted = 0;
  Result result = op.family->forward(call);
  if (call.wanted) result.value = record(call, result.value);
  return deliver(call, std::move(result));
}

// For a registered op, which brings `wanted` first.
py::object forward(const Op& op, PyObject* const* arguments, Py_ssize_t count) {
  Call call(op);
  if (count < 1 || !read_arguments(call, arguments + 1, count - 1)) return py::none();
  const WithoutFunctionModes unobserved;
  call.wanted = as_integer(arguments[0]);
  return deliver(call, op.family->forward(call));
}

// A gradient or None for each input, and then `extra` times None. Null if the kernels decline.
py::object differentiate(Call& call, py::handle gradient, PyObject* const* arguments,
                         Py_ssize_t count, int extra) {
  call.backward = true;
  const bool is_readable = is_plain_tensor(gradient) || PyTuple_CheckExact(gradient.ptr());
  if (!is_readable || !read_arguments(call, arguments, count)) return {};
  Gradients found;
  try {
    const WithoutFunctionModes unobserved;
    call.op.family->backward(call, gradient, found);
  } catch (const Declined&) {
    return {};
  }
  py::tuple gradients(call.inputs + extra);
  for (size_t k = 0; k < gradients.size(); ++k) gradients[k] = found[k] ? found[k] : py::none();
  return std::move(gradients);
}

// For a registered op, which brings `wanted` and the incoming gradient first.
py::object backward(const Op& op, PyObject* const* arguments, Py_ssize_t count) {
  decline_unless(count >= 2);
  Call call(op);
  call.wanted = as_integer(arguments[0]);
  const py::object found = differentiate(call, arguments[1], arguments + 2, count - 2, 0);
  return found ? found : py::none();
}

void set(py::handle object, PyObject* name, py::handle value) {
  if (PyObject_SetAttr(object.ptr(), name, value.ptr()) != 0) throw py::error_already_set();
}

// The `forward` of the op's autograd.Function. Its attributes are what the context's methods set.
py::object function_forward(const Op&, PyObject* const* arguments, Py_ssize_t count) {
  const py::handle context = arguments[0];
  const auto last = py::reinterpret_borrow<py::tuple>(arguments[count - 1]);
  const py::object value = last[0];
  set(context, NG_NAME("to_save"), last[1]), set(context, NG_NAME("state"), last[2]);
  set(context, NG_NAME("materialize_grads"), Py_False);
  if (value.ptr() == arguments[1]) set(context, NG_NAME("dirty_tensors"), py::make_tuple(value));
  return value;
}

// What autograd's engine calls, with the context and the incoming gradient of each result.
py::object function_backward(const Op& op, PyObject* const* given, Py_ssize_t given_count) {
  const py::handle context = given[0];
  py::object gradient = share(given[1]);
  if (given_count > 2) {
    py::tuple parts(given_count - 1);
    for (size_t k = 0; k < parts.size(); ++k) parts[k] = py::handle(given[1 + k]);
    gradient = std::move(parts);
  }
  // Checkpointing lets these be read only once.
  const py::tuple saved = attribute(context, NG_NAME("saved_tensors"));
  const py::tuple state = attribute(context, NG_NAME("state")), packed = state[0];
  const size_t inputs = as_integer(state[3]);
  if (!ask(torch.is_grad_enabled) && is_plain_eager()) {
    PyObject* arguments[kHead + kMostArguments];
    const int count = packed.size(), first = count - inputs;
    for (int i = 0; i < count; ++i) {
      PyObject* const tensor = i < first ? Py_None : PyTuple_GET_ITEM(saved.ptr(), i - first);
      arguments[i] = tensor == Py_None ? PyTuple_GET_ITEM(packed.ptr(), i) : tensor;
    }
    Call call(op);
    call.wanted = as_integer(state[1]), call.kept = state[2];
    if (saved.size() > inputs)
      call.computed = own(PyTuple_GetSlice(saved.ptr(), inputs, saved.size()));
    if (py::object found = differentiate(call, gradient, arguments, count, 1)) return found;
  }
  return op.python.attr("resume_backward")(
      state, saved, *(given_count > 2 ? py::tuple(gradient) : py::make_tuple(gradient)));
}

using Entry = py::object (*)(const Op&, PyObject* const*, Py_ssize_t);

template <Entry kEntry>
PyObject* enter(PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
  return at_boundary([&] {
    return kEntry(*static_cast<Op*>(PyCapsule_GetPointer(capsule, nullptr)), arguments, count);
  });
}

template <Entry kEntry>
py::object callable(const py::capsule& op) {
  static PyMethodDef method = {
      "entry", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter<kEntry>)),
      METH_FASTCALL, nullptr};
  return own(PyCFunction_New(&method, op.ptr()));
}

// The eager entry of a Python `Op`, its forward and backward, and those of its autograd.Function.
py::tuple entries(py::object python) {
  const auto text = [&](const char* name) { return python.attr(name).cast<std::string>(); };
  auto op = std::make_unique<Op>();
  for (const Family* family :
       {&kElementwise, &kRows, &kMean, &kFixed, &kMatrices, &kSample, &kProject, &kRead, &kWrite,
        &kCheck, &kLookup, &kCheckFinite, &kAllFinite, &kClip}) {
    if (family->name == text("family")) op->family = family;
  }
  require(op->family, "a family that it knows");
  const auto& rules = op->family->rules;
  op->rule = std::find(rules.begin(), rules.end(), text("rule")) - rules.begin();
  require(rules.empty() || op->rule < static_cast<int>(rules.size()), "a rule that it knows");
  op->python = python, op->apply = python.attr("apply"),
  op->modes = py::tuple(python.attr("modes"));
  op->name = text("name"), op->backward_name = op->name + " backward";
  op->number = python.attr("number").cast<int>(),
  op->autocasts = python.attr("autocasts").cast<bool>();
  const py::capsule capsule(op.release(), [](void* each) { delete static_cast<Op*>(each); });
  return py::make_tuple(callable<eager>(capsule), callable<forward>(capsule),
                        callable<backward>(capsule), callable<function_forward>(capsule),
                        own(PyInstanceMethod_New(callable<function_backward>(capsule).ptr())));
}

}  // namespace

View Call::autocast(int k, View seen) {
  if (!is_eager || seen.item_size != 2 || !is_float(seen.dtype) || seen.device == kHost ||
      !ask(torch.is_autocast_enabled, py::handle(NG_NAME("cuda"))))
    return seen;
  replacements[k] = input(k).attr("float")();
  return view(arguments[op.family->options + k] = replacements[k]);
}

py::tuple Call::packed() const {
  const int count = op.family->options + inputs;
  py::tuple all(kHead + count);
  all[0] = on_bad, all[1] = py::bool_(with_mask), all[2] = name;
  for (int i = 0; i < count; ++i)
    PyTuple_SET_ITEM(all.ptr(), kHead + i, arguments[i].inc_ref().ptr());
  return all;
}

void Call::settle(const Counts& counts) const {
  if (quiet || counts.total() == 0) return;
  const py::tuple numbers = Shape(counts.of, counts.of + kReasons).as_tuple();
  op.python.attr("on_fault")(packed(), numbers, counts.first_position());
}

void define_entries(py::module_& module) { module.def("entries", entries); }

}  // namespace numguard::bindings
