#include "bindings/plan.h"
#include "bindings/target.h"
#include "core/rules.h"

namespace numguard::bindings {
namespace {

// `in` is the rule's inputs, padded to two with None, and then the incoming gradient or None.
// `in_double` chooses the arithmetic when the result is an integer.
py::object elementwise(py::handle where, int rule, py::handle first_out, py::handle second_out,
                       py::handle first_in, py::handle second_in, py::handle incoming, double eps,
                       double fill, double extra, int wanted, bool in_double) {
  const Target target(where);
  const View outputs[] = {target.output(first_out), target.output(second_out)};
  const int lead = first_out.is_none();
  const View& result = outputs[lead];
  ElementwiseJob job = {};
  job.rule = rule, job.backward = !incoming.is_none();
  job.dtype = result.dtype != DType::kInt64 ? result.dtype
              : in_double                   ? DType::kFloat64
                                            : DType::kFloat32;
  require(is_arithmetic_float(job.dtype) && result.parts == 1, "a real floating-point result");
  if (result.count == 0) return py::none();

  Plan<kElementwiseOperands> plan;
  for (int dim = 0; dim < result.ndim; ++dim) plan.add(result.shape[dim]);
  const auto attach = [&](int k, const View& operand) {
    plan.broadcast(k, operand);
    job.data[k] = operand.data, job.stored[k] = operand.dtype;
  };
  for (int k = 0; k < 2; ++k) {
    require(!outputs[k].data || outputs[k].has_shape_of(result), "results of one shape");
    attach(k, outputs[k]);
  }
  int k = kFirstIn;
  for (const py::handle input : {first_in, second_in, incoming}) {
    const int operand = k++;
    if (input.is_none()) continue;
    const View found = view(input);
    if (!is_arithmetic_float(found.dtype) || found.parts != 1) throw_unreadable();
    if (found.ndim == 0 &&
        found.device == kHost) {  // as in torch, it may meet tensors of any device
      job.constant[operand] = load_float<double>(found.data, found.dtype);
    } else {
      target.claim(found);
      attach(operand, found);
    }
  }
  plan.follow(lead);
  job.loop = plan.loop();
  job.double_options = {range_of<double>(job.dtype), eps, fill, extra, wanted};
  job.single_options = {range_of<float>(job.dtype), float(eps), float(fill), float(extra), wanted};
  return target.run(job, result.count);
}

}  // namespace

void define_elementwise(py::module_& module) {
  module.def("elementwise", elementwise);
  py::dict rules;
  Rules::for_each([&](auto rule, int place) { rules[rule.kName] = place; });
  module.attr("RULES") = rules;
}

}  // namespace numguard::bindings
