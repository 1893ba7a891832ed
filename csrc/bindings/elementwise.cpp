// Options: the result's dtype or None, eps, fill and overflow. An input is a tensor or a number.
#include <cmath>

#include "bindings/target.h"
#include "core/rules.h"

namespace numguard::bindings {
namespace {

template <class Rule>
bool is_rule(const Call& call) {
  static const int wanted =
      std::find(kElementwise.rules.begin(), kElementwise.rules.end(), Rule::kName) -
      kElementwise.rules.begin();
  return call.op.rule == wanted;
}

struct Operand {
  py::object tensor;
  View view;
  bool is_constant =
      true;  // a number; or a 0-dim CPU tensor, which may meet any device, as in torch
  double constant = 0;

  // As torch ranks them in promotion.
  int rank() const { return !tensor ? 0 : view.ndim == 0 ? 1 : 2; }
};

double log_of_smallest(DType dtype) {
  constexpr int kExponents[] = {-1074, -149, -24, -133};
  return kExponents[static_cast<int>(dtype)] * M_LN2;
}

double logit_of_largest_below_one(DType dtype) {
  constexpr int kDigits[] = {53, 24, 11, 8};
  return std::log(std::ldexp(1, kDigits[static_cast<int>(dtype)]) - 1);
}

class Operands {
 public:
  Operand in[2];
  Shape shape;
  DType dtype;  // for to_index, that of the arithmetic
  const Operand* lead = nullptr;

  explicit Operands(Call& call) : call_(call) {
    decline_unless(call.inputs == 1 || call.inputs == 2);
    const bool promotes = call.option(0).is_none();
    for (int k = 0; k < call.inputs; ++k) read(k, promotes);
    decline_unless(lead);
    dtype = promotes ? promoted() : as_dtype(call.option(0));
    for (int k = 0; k < call.inputs; ++k) convert(k);
  }

  py::object allocate(DType of) const {
    for (const Operand& x : in) {
      if (x.tensor && x.view.has_shape_of(shape) && (!x.is_constant || &x == lead))
        return empty_like(x.tensor, x.view.dtype == of ? py::handle() : dtype_object(of));
    }
    return new_empty(lead->tensor, shape, dtype_object(of));
  }

  // All but the results. `plan` gets the strides.
  ElementwiseJob start_job(const Target& target, Plan<kElementwiseOperands>& plan) const {
    ElementwiseJob job = {};
    job.rule = call_.op.rule, job.dtype = dtype, job.summed = -1;
    for (int dim = 0; dim < shape.ndim; ++dim) plan.add(shape.shape[dim]);
    for (int k = 0; k < call_.inputs; ++k) {
      job.constant[kFirstIn + k] = in[k].constant;
      if (!in[k].is_constant) target.claim(in[k].view), attach(job, plan, kFirstIn + k, in[k].view);
    }
    const double eps = as_number(call_.option(1)), fill = as_number(call_.option(2));
    const bool saturates = is_text(call_.option(3), NG_NAME("saturate"));
    const Range<double> range = range_of<double>(dtype);
    decline_unless(eps >= 0 && std::abs(fill) <= range.largest &&
                   (saturates || is_text(call_.option(3), NG_NAME("fill"))));
    const double own = extra(target),
                 top = is_rule<Logit>(call_) ? logit_of_largest_below_one(dtype) : 0;
    job.double_options = {range, eps, fill, own, top, saturates || call_.clips, call_.wanted};
    job.single_options = {
        range_of<float>(dtype),   float(eps),  float(fill), float(own), float(top),
        saturates || call_.clips, call_.wanted};
    return job;
  }

  static void attach(ElementwiseJob& job, Plan<kElementwiseOperands>& plan, int k,
                     const View& view) {
    plan.broadcast(k, view), job.data[k] = view.data, job.stored[k] = view.dtype;
  }

 private:
  void read(int k, bool promotes) {
    Operand& x = in[k];
    if (!is_plain_tensor(call_.input(k))) return void(x.constant = as_number(call_.input(k)));
    x.view = view(call_.input(k));
    decline_unless(x.view.is_real_float());
    // torch divides a number by a tensor through `reciprocal`, which autocast widens.
    if (promotes && (call_.op.autocasts || (is_rule<Div>(call_) && k == 1 && !in[0].tensor)))
      x.view = call_.autocast(k, x.view);
    x.tensor = share(call_.input(k));
    x.is_constant = x.view.ndim == 0 && x.view.in_host_memory;
    if (x.is_constant) x.constant = load_float<double>(x.view.data, x.view.dtype);
    shape.broadcast(x.view);
    if (!lead || (lead->is_constant && !x.is_constant)) lead = &x;
  }

  DType promoted() const {
    if (is_rule<ToIndex>(call_)) {  // whose arithmetic must hold the size and the fill exactly
      const double size = in[1].constant, fill = std::abs(as_number(call_.option(2)));
      decline_unless(!in[1].tensor && fill < 0x1p53 &&
                     !(call_.clips && !(size > 0 && is_finite(size))));
      const bool is_small = fill <= 0x1p24 && (size <= 0x1p24 || !is_finite(size));
      return is_small && lead->view.item_size < 8 ? DType::kFloat32 : DType::kFloat64;
    }
    const DType first = in[0].view.dtype, second = in[1].view.dtype;
    if (in[0].rank() != in[1].rank()) return in[0].rank() > in[1].rank() ? first : second;
    return first == second ? first : std::min({first, second, DType::kFloat32});
  }

  // A kernel that loads a float into float32 or float64 rounds it as a cast would. Into 16 bits
  // torch rounds first, except for a single denominator. We also spare a number that float16 would
  // turn into an infinity or rob of its digits, as `a / b` does.
  void convert(int k) {
    Operand& x = in[k];
    const bool is_single = x.is_constant || (x.view.count == 1 && x.view.in_host_memory);
    if (float_size(dtype) > 2 || (is_rule<Div>(call_) && k == 1 && is_single)) return;
    if (x.is_constant) {
      const double size = std::abs(x.constant);
      if (dtype == DType::kFloat16 && (size < 0x1p-14 || size > 65504)) return;
      alignas(8) char rounded[8];
      store_number(rounded, dtype, x.constant), x.constant = load_float<double>(rounded, dtype);
    } else if (x.view.dtype != dtype) {
      x.tensor = x.tensor.attr("to")(dtype_object(dtype)), x.view = view(x.tensor);
    }
  }

  double extra(const Target& target) const {
    if (is_rule<Log>(call_) || is_rule<Logit>(call_)) return log_of_smallest(dtype);
    if (is_rule<Pow>(call_)) return in[1].is_constant ? in[1].constant : std::nan("");
    const bool as_cuda = target.on_gpu() && !is_emulated();
    const bool by_number = is_rule<Div>(call_) && in[1].is_constant && is_finite(in[1].constant);
    return as_cuda && by_number && in[1].constant != 0 ? 1 / in[1].constant : 0;
  }

  Call& call_;
};

Result elementwise_forward(Call& call) {
  const bool indexes = is_rule<ToIndex>(call);
  if (indexes) call.wanted = 0;
  const Operands operands(call);
  Target target(operands.lead->view.device, &call);
  Plan<kElementwiseOperands> plan;
  ElementwiseJob job = operands.start_job(target, plan);
  Result result = {operands.allocate(indexes ? DType::kInt64 : operands.dtype)};
  if (call.with_mask) result.mask = empty_like(result.value, dtype_object(DType::kBool));
  const View value = target.output(result.value);
  if (value.count == 0) return result;
  Operands::attach(job, plan, kFirstOut, value);
  Operands::attach(job, plan, kSecondOut, target.output(result.mask));
  target.run_and_settle([&](bool in_memory_order) {
    const bool reorders = in_memory_order && !value.is_contiguous();
    job.loop = reorders ? Plan(plan).follow(kFirstOut).loop() : plan.loop();
    target.run(job, value.count);
    return reorders;
  });
  if (target.defers()) {
    Probes probes(value);
    for (const Operand& x : operands.in)
      x.is_constant ? probes.add(x.constant) : probes.add(x.view);
    target.defer(probes.job());
  }
  return result;
}

void elementwise_backward(Call& call, py::handle gradient, Gradients& found) {
  const Operands operands(call);
  Target target(operands.lead->view.device, &call);
  const View incoming = target.input(gradient);
  decline_unless(incoming.is_real_float() && incoming.has_shape_of(operands.shape) &&
                 incoming.count > 0);
  Plan<kElementwiseOperands> plan;
  ElementwiseJob job = operands.start_job(target, plan);
  job.backward = true;
  Operands::attach(job, plan, kIncoming, incoming);

  // A GPU's division also rounds the gradient of a 16-bit input beside a float32 one.
  const bool narrows = target.on_gpu() && is_rule<Div>(call) && operands.dtype == DType::kFloat32;
  const auto is_as_given = [&](int k) {
    const Operand& x = operands.in[k];
    return x.tensor.is(call.input(k)) && x.view.device == target.device() &&
           (x.view.dtype == operands.dtype || (narrows && x.view.item_size == 2));
  };
  bool is_final[2] = {};
  int lead = kIncoming, broadcast = -1, broadcasts = 0;
  const auto give = [&](int k, py::object result) {
    found[k] = std::move(result);
    Operands::attach(job, plan, k, target.output(found[k]));
  };
  for (int k = 0; k < call.inputs; ++k) {
    if (!call.wants(k)) continue;
    if (operands.in[k].view.has_shape_of(operands.shape)) {
      is_final[k] = is_as_given(k);
      give(lead = k, operands.allocate(is_final[k] ? operands.in[k].view.dtype : operands.dtype));
    } else {
      broadcast = k, ++broadcasts;
    }
  }
  if constexpr (kWithCuda) {
    if (target.on_gpu() && broadcasts == 1 && is_as_given(broadcast)) {
      give(job.summed = broadcast, empty_like(call.input(broadcast)));
      job.loop = Plan(plan).follow(lead).loop();
      is_final[broadcast] = cuda::can_sum(job);
      if (!is_final[broadcast]) job.summed = -1, found[broadcast] = {};
    }
  }
  for (int k = 0; k < call.inputs; ++k) {
    if (call.wants(k) && !found[k]) give(lead = k, operands.allocate(operands.dtype));
  }
  job.loop = plan.follow(lead).loop();
  target.run(job, incoming.count);
  for (int k = 0; k < call.inputs; ++k) {
    if (found[k] && !is_final[k])
      found[k] = sum_to(call, target, found[k], operands.in[k].view, call.input(k));
  }
  call.settle(target.take());
}

std::vector<std::string> rule_names() {
  std::vector<std::string> names;
  Rules::for_each([&](auto rule, int) { names.push_back(rule.kName); });
  return names;
}

}  // namespace

const Family kElementwise = {"elementwise", 4, elementwise_forward, elementwise_backward,
                             rule_names()};

}  // namespace numguard::bindings
