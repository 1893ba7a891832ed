// The arguments of an op on matrices. There are three options: the fill, or for a decomposition
// whether the op itself moves ties; `left`, `upper` or `full_matrices`; and the most jitter or the
// driver.
#pragma once

#include <cmath>

#include "bindings/target.h"

namespace numguard::bindings {

enum Factorisation { kInverse, kSolve, kCholesky, kEigh, kSvd };

inline Shape appended(Shape shape, int64_t rows, int64_t columns) {
  return shape.append(rows).append(columns);
}

class Batch {
 public:
  const Call& call;
  const Factorisation rule;
  View a;
  int64_t rows, columns, rank, right_sides = 0;
  double fill = 0, max_jitter = 0;
  Shape shape;
  py::object matrices, right;  // the second is a system's right side
  bool right_is_vector = false;

  explicit Batch(const Call& call) : call(call), rule(Factorisation(call.op.rule)) {
    decline_unless(call.inputs == (rule == kSolve ? 2 : 1));
    a = read(0, matrices);
    decline_unless(a.ndim >= 2);
    rows = a.shape[a.ndim - 2], columns = a.shape[a.ndim - 1], rank = std::min(rows, columns);
    if (rule < kEigh) fill = as_number(call.option(0));
    decline_unless((rows == columns || rule == kSvd) &&
                   std::abs(fill) <= range_of<double>(a.dtype).largest);
    shape.append(a.shape, a.end() - 2);
    if (rule == kCholesky) read_max_jitter(call.option(2));
    if (rule != kSolve) return;
    decline_unless(as_flag(call.option(1)));
    View b = read(1, right);
    right_is_vector = b.ndim == 1 || b.has_shape_of(Shape(a.shape, a.end() - 1));
    if (right_is_vector) b = b.unsqueezed(b.ndim);
    decline_unless(b.has_dtype_of(a) && b.device == a.device && b.ndim >= 2 &&
                   b.shape[b.ndim - 2] == rows);
    shape.broadcast(Shape(b.shape, b.end() - 2)), right_sides = b.shape[b.ndim - 1];
  }

  // Before torch's ops get the two: detaches them, and makes a vector a column.
  void prepare_for_torch() {
    for (py::object* each : {&matrices, &right}) {
      if (!*each) continue;
      decline_unless(!py::type::handle_of(*each).is(torch.ForeignArray));
      *each = each->attr("detach")();
    }
    if (right_is_vector) right = right.attr("unsqueeze")(-1);
  }

  Triangle triangle() const {
    if (rule != kCholesky && rule != kEigh) return Triangle::kBoth;
    return as_flag(call.option(1)) ? Triangle::kUpper : Triangle::kLower;
  }

  // `tensor` may be replaced by a copy, since the kernels take one stride between matrices. With
  // `dims` of 1 it holds vectors, each of which is a row.
  Matrices describe(py::object& tensor, Triangle read = Triangle::kBoth, int dims = 2) const {
    View own = view(tensor);
    decline_unless(own.has_dtype_of(a) && own.device == a.device);
    const Shape repeated = Shape(shape).append(own.end() - dims, own.end());
    if (dims == 1) own = own.unsqueezed(own.ndim - 1);
    const Shape whole = appended(shape, own.shape[own.ndim - 2], own.shape[own.ndim - 1]);
    const View all = own.expanded(whole);
    const int dim = shape.ndim;
    Matrices found = {
        all.data, 0, all.shape[dim], all.shape[dim + 1], all.stride[dim], all.stride[dim + 1],
        read};
    if (all.is_walked_evenly(whole, 0, dim, found.stride)) return found;
    tensor = tensor.attr("expand")(repeated.as_tuple()).attr("contiguous")();
    return describe(tensor, read, dims);
  }

  // For a step to which the order of the numbers is nothing: a warp then reads neighbours.
  Matrices as_stored(py::object& tensor, Triangle read = Triangle::kBoth) const {
    const Matrices m = describe(tensor, read);
    const bool is_by_rows =
        m.rows == 1 || (m.columns > 1 && std::abs(m.column_step) <= std::abs(m.row_step));
    return is_by_rows ? m : m.transposed();
  }

  MatrixJob job(MatrixStep step, py::object& result) const {
    MatrixJob job = {};
    job.step = step, job.dtype = a.dtype, job.count = shape.elements(), job.fill = fill;
    job.result = step == MatrixStep::kCouple ? describe(result) : as_stored(result);
    return job;
  }

  void run(Target& target, const MatrixJob& job) const {
    target.run_with_scratch(job, job.count * job.result.rows * job.result.columns, matrices);
  }

  py::object new_flags() const { return new_empty(matrices, shape, dtype_object(DType::kBool)); }

 private:
  // The default is that of `_or_default` in numguard/ops/linalg/cholesky.py, for a small matrix.
  void read_max_jitter(py::handle given) {
    const double epsilon = a.dtype == DType::kFloat64 ? kEpsilon<double> : kEpsilon<float>;
    max_jitter = given.is_none() ? 8 * rows * epsilon : as_number(given);
    decline_unless(max_jitter >= 0 && max_jitter < kInfinity);
  }

  View read(int k, py::object& kept) const {
    const View seen = view(kept = share(call.input(k)));
    decline_unless(seen.is_real_float() && seen.item_size >= 4 && seen.count > 0);
    return seen;
  }
};

// In small_matrices.cpp.
bool is_small(const Batch& batch);
Result small_forward(Call& call, Batch& batch);
void small_backward(Call& call, Batch& batch, py::handle gradient, Gradients& found);

}  // namespace numguard::bindings
