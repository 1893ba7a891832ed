// numguard._C. Each kernel takes a `Target` first, and then tensors that Python has allocated.
#include "bindings/target.h"

PYBIND11_MODULE(_C, module) {
  using namespace numguard::bindings;
  module.def("bind", numguard::bindings::bind);
  define_devices(module);
  define_elementwise(module);
  define_scan(module);
  define_norm(module);
  define_project(module);
  define_index(module);
  define_coordinates(module);
}
