// The batches of the matrices' family that a rule of core/small takes whole, in one launch. In an
// eager call a decomposition's results are a tuple, which spares packing and unpacking them.
#include "bindings/matrix_batch.h"
#include "core/small/rules.h"

namespace numguard::bindings {
namespace {

// The place of a rule in SmallRules, or -1, and the widths of its operands.
struct SmallRule {
  int place = -1, inputs = 0, operands = 0;
  Width widths[kSmallOperands];

  SmallRule(std::string_view name, int64_t size) {
    SmallRules::for_each([&](auto rule, int at) {
      if (rule.kSize != size || name != rule.kName) return;
      place = at, inputs = rule.kInputs, operands = rule.kOperands;
      for (int k = 0; k < operands; ++k) widths[k] = rule.width(k);
    });
  }

  int64_t count_results() const {
    int64_t count = 0;
    for (int k = inputs; k < operands; ++k) count += widths[k].count();
    return count;
  }

  // The results one after another, in a row whose numbers are `step` bytes apart.
  void unpack(char* data, int64_t stride, int64_t step, SmallOperand* all) const {
    for (int k = inputs; k < operands; data += widths[k++].count() * step)
      all[k] = {data, stride, widths[k].size * step, step};
  }
};

SmallOperand as_operand(const Matrices& m) { return {m.data, m.stride, m.row_step, m.column_step}; }

class SmallCall {
 public:
  SmallJob job = {};

  SmallCall(Call& call, Batch& batch)
      : batch_(batch), rule_(kMatrices.rules[batch.rule], batch.rows) {
    decline_unless(!is_decomposition() || as_flag(call.option(0)));  // the kernels do move ties
    job.rule = rule_.place, job.dtype = batch.a.dtype, job.count = batch.shape.elements();
    job.options = {call.backward, call.wanted != 0, int(batch.right_sides), batch.fill,
                   batch.max_jitter};
    job.read[0] = as_lower(batch.describe(batch.matrices));
    if (batch.right) attach_like_right(batch.right, job.read + 1);
  }

  bool is_decomposition() const { return batch_.rule >= kEigh; }
  int count_parts() const { return rule_.operands - rule_.inputs; }

  Shape shape_of_part(int part) const {
    const Width width = rule_.widths[rule_.inputs + part];
    Shape shape = batch_.shape;
    for (int dim = 0; dim < width.dims; ++dim) shape.append(width.size);
    return shape;
  }

  // Of the op's one value.
  Shape shape_of_value() const {
    if (is_decomposition()) return Shape(batch_.shape).append(rule_.count_results());
    Shape shape = shape_of_part(0);
    return batch_.right && !batch_.right_is_vector ? shape.append(batch_.right_sides) : shape;
  }

  // `all` is what the job reads or writes. These may replace the tensor, as `describe` does.
  void attach_part(int part, py::object& tensor, SmallOperand* all) const {
    const int k = rule_.inputs + part;
    all[k] = as_operand(batch_.describe(tensor, Triangle::kBoth, rule_.widths[k].dims));
  }

  void attach_value(py::object& tensor, SmallOperand* all) const {
    if (batch_.right) return attach_like_right(tensor, all + rule_.inputs);
    const Matrices m = batch_.describe(tensor, Triangle::kBoth, is_decomposition() ? 1 : 2);
    if (is_decomposition()) return rule_.unpack(m.data, m.stride, m.column_step, all);
    all[1] = as_lower(m);
  }

  void attach_like_right(py::object& tensor, SmallOperand* sides) const {
    const Matrices m = batch_.right_is_vector
                           ? batch_.describe(tensor, Triangle::kBoth, 1).transposed()
                           : batch_.describe(tensor);
    for (int side = 0; side < m.columns; ++side)
      sides[side] = {m.data + side * m.column_step, m.stride, 0, m.row_step};
  }

  void run(Target& target) const { target.run(job, 64 * job.count); }

 private:
  Batch& batch_;
  const SmallRule rule_;

  // The rules know only the lower triangle.
  SmallOperand as_lower(const Matrices& m) const {
    return as_operand(batch_.triangle() == Triangle::kUpper ? m.transposed() : m);
  }
};

py::object new_result(const Batch& batch, const Target& target, const Shape& shape) {
  py::object result = new_empty(batch.matrices, shape);
  target.output(result);
  return result;
}

// The results of a rule with one input, packed, for the reference to differentiate. They are
// infinite for a bad matrix. Nothing is counted, and no tie is moved.
py::object small_factors(const std::string& name, py::handle matrices, double max_jitter) {
  return unless_declined([&] {
    decline_unless(is_plain_tensor(matrices));
    const View x = view(matrices);
    require(x.ndim == 3 && x.shape[1] == x.shape[2] && x.is_real_float() && x.item_size >= 4,
            "a list of square matrices");
    const SmallRule rule(name, x.shape[2]);
    require(rule.inputs == 1, "a rule for small matrices");
    Target target(x.device);
    py::object packed =
        new_empty(matrices, Shape().append(x.shape[0]).append(rule.count_results()));
    const View to = target.output(packed);
    SmallJob job = {rule.place, x.dtype, x.shape[0], {false, false, 0, kInfinity, max_jitter},
                    {},         {},      nullptr};
    job.read[0] = {x.data, x.stride[0], x.stride[1], x.stride[2]};
    rule.unpack(to.data, to.stride[0], to.item_size, job.written);
    target.run(job, 64 * job.count);
    return packed;
  });
}

}  // namespace

bool is_small(const Batch& batch) {
  return batch.rows == batch.columns && batch.right_sides <= kMostRightSides &&
         SmallRule(kMatrices.rules[batch.rule], batch.rows).place >= 0;
}

Result small_forward(Call& call, Batch& batch) {
  SmallCall small(call, batch);
  Target target(batch.a.device, &call);
  Result result;
  if (small.is_decomposition() && call.is_eager) {
    py::tuple parts(small.count_parts());
    for (int part = 0; part < small.count_parts(); ++part) {
      py::object tensor = new_result(batch, target, small.shape_of_part(part));
      small.attach_part(part, tensor, small.job.written), parts[part] = tensor;
    }
    result.value = std::move(parts);
  } else {
    result.value = new_result(batch, target, small.shape_of_value());
    small.attach_value(result.value, small.job.written);
  }
  if (call.with_mask) small.job.mask = target.output(result.mask = batch.new_flags()).as<bool>();
  small.run(target);
  call.settle(target.take());
  return result;
}

void small_backward(Call& call, Batch& batch, py::handle gradient, Gradients& found) {
  SmallCall small(call, batch);
  Target target(batch.a.device, &call);
  py::object incoming[3];
  const auto take = [&](int part, py::handle tensor, const Shape& shape) -> py::object& {
    decline_unless(is_plain_tensor(tensor) && target.input(tensor).has_shape_of(shape));
    return incoming[part] = share(tensor);
  };
  if (PyTuple_CheckExact(gradient.ptr())) {
    for (int part = 0; part < small.count_parts(); ++part) {
      const py::handle each = PyTuple_GET_ITEM(gradient.ptr(), part);
      if (!each.is_none())
        small.attach_part(part, take(part, each, small.shape_of_part(part)), small.job.read);
    }
  } else {
    small.attach_value(take(0, gradient, small.shape_of_value()), small.job.read);
  }
  if (call.wants(0)) {
    found[0] = new_result(batch, target, Shape(batch.shape).append(batch.rows).append(batch.rows));
    small.job.written[0] = as_operand(batch.describe(found[0]));
  }
  if (call.wants(1)) {
    found[1] = new_result(batch, target, small.shape_of_value());
    small.attach_like_right(found[1], small.job.written + 1);
  }
  small.run(target);
  for (int k = 0; k < call.inputs; ++k) {
    const View given = view(call.input(k));
    if (found[k] && !given.has_shape_of(fresh_view(found[k])))
      found[k] = sum_to(call, target, found[k], given, call.input(k));
  }
  call.settle(target.take());
}

void define_small_matrices(py::module_& module) { module.def("small_factors", small_factors); }

}  // namespace numguard::bindings
