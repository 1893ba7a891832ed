// One call of an op, as the families of ops see it.
//
// Note [Entries]
// An op's entry takes `(on_bad, return_mask, name, *options, *inputs)` as the user gave them, and
// does everything: checks, allocation, the launch and autograd. It returns None for anything that
// is unusual or wrong. Python's router then names the mistake, or tidies the arguments and calls
// again, or takes another route. Python also runs when a call meets a fault, and at no other time.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "bindings/view.h"
#include "core/ledger.h"

namespace numguard::bindings {

enum class Mode : uint8_t { kFill, kWarn, kRaise, kDefer, kReport };

struct Call;

struct Result {
  py::object value, mask = {};
};

constexpr int kMostArguments = 14;
using Gradients = std::array<py::object, kMostArguments>;  // null where none is wanted

struct Family {
  const char* name;
  int options;
  Result (*forward)(Call&);
  // If the value was a tuple, so is `gradient`, with None for a part that has none.
  void (*backward)(Call&, py::handle gradient, Gradients&);
  // The names of its rules, whose places are what `Op::rule` holds.
  std::vector<std::string> rules;
};

// The native half of a Python `Op`.
struct Op {
  py::object python, apply, modes;
  py::dict slots;  // of the ledger, by label
  std::string name, backward_name;
  const Family* family;
  int rule, number;
  bool autocasts;
};

struct Call {
  const Op& op;
  Mode mode = Mode::kFill;
  bool with_mask = false, clips = false, backward = false;
  bool is_eager = false;  // no compiler has dealt with autocast and autograd
  bool quiet = false;     // nothing is counted or raised
  int wanted = 0;         // bit k: input k needs a gradient
  int inputs = 0;
  py::handle on_bad, name;
  // What backward needs in place of input 0, such as its shape. None if it needs nothing.
  py::object kept = {};
  bool keeps_source = true;
  // A tuple of the tensors that backward would have to compute again. Null if it has none.
  py::object computed = {};
  py::handle arguments[kMostArguments];
  py::object replacements[2];

  explicit Call(const Op& op) : op(op) {}

  py::handle option(int k) const { return arguments[k]; }
  py::handle input(int k) const { return arguments[op.family->options + k]; }
  bool wants(int k) const { return wanted >> k & 1; }
  bool waits() const { return !quiet && (mode == Mode::kRaise || mode == Mode::kWarn); }
  bool explains() const { return waits() || (!quiet && mode == Mode::kDefer); }

  // Input `k`, one of the first two, in float32 if CUDA's autocast would make it so.
  View autocast(int k, View view);
  // `(on_bad, return_mask, name, *options, *inputs)`.
  py::tuple packed() const;
  // Has Python raise, warn or count, if there is anything to.
  void settle(const Counts& counts) const;
};

extern const Family kElementwise, kRows, kMean, kFixed, kMatrices, kSample, kProject, kRead, kWrite,
    kCheck, kLookup, kCheckFinite, kAllFinite, kClip;

// For a function of the module that is no op's entry: what `body` gives, or None if it declines.
template <class Body>
py::object unless_declined(Body&& body) {
  try {
    const WithoutFunctionModes unobserved;
    return body();
  } catch (const Declined&) {
    return py::none();
  }
}

// For a function that Python calls directly, without pybind11 to translate what it throws.
template <class Body>
PyObject* at_boundary(Body&& body) {
  try {
    return body().release().ptr();
  } catch (const Declined&) {
    Py_RETURN_NONE;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void define_entries(py::module_& module);
void define_devices(py::module_& module);
void define_project(py::module_& module);
void define_small_matrices(py::module_& module);
void define_coordinates(py::module_& module);
void define_finite(py::module_& module);
void define_step(py::module_& module);
void define_tracing(py::module_& module);
void define_interpreter(py::module_& module);

}  // namespace numguard::bindings
