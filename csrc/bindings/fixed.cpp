// No options. The inputs are one or two tensors of one dtype, whose batch dimensions broadcast.
#include "bindings/fixed.h"

#include "core/rules.h"

namespace numguard::bindings {

FixedRule find_fixed_rule(std::string_view name, int64_t size) {
  FixedRule found;
  FixedRules::for_each([&](auto rule, int place) {
    if (rule.kIn.size == size && name == rule.kName)
      found = {place, rule.kInputs, rule.kIn, rule.kOut};
  });
  return found;
}

void FixedPlan::attach(int k, View view, int dims) {
  if (!view.data) return;
  view.ndim -= dims;
  const int64_t *const shape = view.shape + view.ndim, *const stride = view.stride + view.ndim;
  const int64_t height = dims == 2 ? shape[0] : 1, width = dims ? shape[dims - 1] : 1;
  require(height * width <= kWidest, "a short row");
  for (int i = 0; dims && i < height * width; ++i)
    job.within[k][i] = i / width * stride[0] + i % width * stride[dims - 1];
  rows.broadcast(k, view), job.data[k] = view.data;
}

void FixedPlan::run(Target& target, bool in_memory_order) {
  job.rows = in_memory_order ? Plan(rows).follow(kFirstIn).loop() : rows.loop();
  target.run(job, 4 * job.rows.count);
}

namespace {

struct FixedCall {
  View in[2];
  Shape batch;
  FixedRule rule;

  explicit FixedCall(const Call& call) {
    decline_unless(call.inputs == 1 || call.inputs == 2);
    for (int k = 0; k < call.inputs; ++k) {
      const View& x = in[k] = view(call.input(k));
      decline_unless(x.is_real_float() && x.has_dtype_of(in[0]) && x.ndim > 0 && x.count > 0);
      if (k == 0) rule = find_fixed_rule(kFixed.rules[call.op.rule], x.shape[x.ndim - 1]);
      decline_unless(rule.inputs == call.inputs && x.ndim >= rule.in.dims);
      for (int dim = x.ndim - rule.in.dims; dim < x.ndim; ++dim)
        decline_unless(x.shape[dim] == rule.in.size);
      batch.broadcast(Shape(x.shape, x.end() - rule.in.dims));
    }
  }

  Shape with_row(Width width) const {
    Shape shape = batch;
    for (int dim = 0; dim < width.dims; ++dim) shape.append(width.size);
    return shape;
  }

  FixedPlan plan(const Call& call, const Target& target) const {
    FixedPlan plan(rule.place, call.backward, call.wanted, in[0].dtype);
    for (int dim = 0; dim < batch.ndim; ++dim) plan.rows.add(batch.shape[dim]);
    for (int k = 0; k < call.inputs; ++k)
      target.claim(in[k]), plan.attach(kFirstIn + k, in[k], rule.in.dims);
    return plan;
  }
};

Result fixed_forward(Call& call) {
  const FixedCall fixed(call);
  Target target(fixed.in[0].device, &call);
  FixedPlan plan = fixed.plan(call, target);
  Result result = {new_empty(call.input(0), fixed.with_row(fixed.rule.out))};
  if (call.with_mask)
    result.mask = new_empty(result.value, fixed.batch, dtype_object(DType::kBool));
  plan.attach(kFirstOut, target.output(result.value), fixed.rule.out.dims);
  plan.attach(kSecondOut, target.output(result.mask), 0);
  plan.run(target, false);
  call.settle(target.take());
  return result;
}

void fixed_backward(Call& call, py::handle gradient, Gradients& found) {
  const FixedCall fixed(call);
  Target target(fixed.in[0].device, &call);
  const View incoming = target.input(gradient);
  decline_unless(incoming.has_dtype_of(fixed.in[0]) &&
                 incoming.has_shape_of(fixed.with_row(fixed.rule.out)));
  FixedPlan plan = fixed.plan(call, target);
  plan.attach(kIncoming, incoming, fixed.rule.out.dims);
  const Shape full = fixed.with_row(fixed.rule.in);
  for (int k = 0; k < call.inputs; ++k) {
    if (call.wants(k))
      plan.attach(k, target.output(found[k] = new_empty(gradient, full)), fixed.rule.in.dims);
  }
  plan.run(target, false);
  for (int k = 0; k < call.inputs; ++k) {
    if (found[k] && !fixed.in[k].has_shape_of(full))
      found[k] = sum_to(call, target, found[k], fixed.in[k], call.input(k));
  }
  call.settle(target.take());
}

std::vector<std::string> fixed_rule_names() {
  std::vector<std::string> names;
  FixedRules::for_each([&](auto rule, int) { names.push_back(rule.kName); });
  return names;
}

}  // namespace

const Family kFixed = {"fixed", 0, fixed_forward, fixed_backward, fixed_rule_names()};

}  // namespace numguard::bindings
