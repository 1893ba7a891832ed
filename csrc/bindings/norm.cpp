#include "bindings/plan.h"
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

// Every tensor has the dimensions of `x`; what has one number a row has size 1 at `dim`.
py::object norm(py::handle where, bool normalize, py::handle x, py::handle incoming, py::handle out,
                py::handle mask, int dim, bool gradient_wanted) {
  const Target target(where);
  const View views[] = {target.input(x), target.optional(incoming), target.output(out),
                        target.output(mask)};
  const View& in = views[kNormIn];
  require(dim >= 0 && dim < in.ndim && is_arithmetic_float(in.dtype) && in.parts == 1,
          "rows of real numbers");
  NormJob job = {normalize, !incoming.is_none(), gradient_wanted, in.dtype, {}, in.shape[dim], {},
                 {}};
  if (in.count == 0) throw_unreadable();
  Plan<kNormOperands> plan;
  for (int i = 0; i < in.ndim; ++i) plan.add(in.shape[i]);
  for (int k = 0; k < kNormOperands; ++k) {
    require(k == kNormMask || !views[k].data || views[k].dtype == in.dtype, "one dtype");
    plan.broadcast(k, views[k]);
    job.data[k] = views[k].data, job.step[k] = plan[dim].stride[k];
  }
  plan[dim].size = 1;
  plan.follow(kNormIn);
  job.rows = plan.loop();
  return target.run(job, in.count);
}

}  // namespace

void define_norm(py::module_& module) { module.def("norm", norm); }

}  // namespace numguard::bindings
