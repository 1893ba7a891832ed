// numguard._C. Most of it is reached through `entries`: see Note [Entries].
#include "bindings/call.h"

PYBIND11_MODULE(_C, module) {
  using namespace numguard::bindings;
  module.def("bind", numguard::bindings::bind);
  define_entries(module);
  define_devices(module);
  define_finite(module);
  define_project(module);
  define_small_matrices(module);
  define_coordinates(module);
  define_step(module);
  define_tracing(module);
  define_interpreter(module);
}
