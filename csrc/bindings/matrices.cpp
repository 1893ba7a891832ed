// torch factors, and a kernel judges each matrix and repairs. A decomposition's results are packed
// into one row for each matrix. Small matrices go on to small_matrices.cpp.
#include "bindings/matrix_batch.h"

namespace numguard::bindings {
namespace {

py::object linalg(const char* name) { return torch.linalg.attr(name); }
py::object transposed(py::handle x) { return attribute(x, NG_NAME("mT")); }
py::object product(py::handle a, py::handle b) {
  return own(PyNumber_MatrixMultiply(a.ptr(), b.ptr()));
}
py::object product(py::handle a, py::handle b, py::handle c) { return product(a, product(b, c)); }

// What torch makes of a batch. The last are what backward needs.
struct Factors {
  py::object value, judged, info = {}, values = {};
  py::list computed = py::list();
};

Factors decompose(Batch& batch, Target& target) {
  py::object tame = batch.matrices.attr("clone")();
  MatrixJob job = batch.job(MatrixStep::kTame, tame);
  job.in[0] = batch.as_stored(batch.matrices, batch.triangle());
  batch.run(target, job);
  const Call& call = batch.call;
  const py::tuple parts =
      batch.rule == kEigh
          ? linalg("eigh")(tame, batch.triangle() == Triangle::kUpper ? "U" : "L")
          : linalg("svd")(tame, as_flag(call.option(1)), py::arg("driver") = call.option(2));
  py::list flat;
  for (const py::handle part : parts) flat.append(part.attr("flatten")(batch.shape.ndim));
  Factors factors = {torch.cat(flat, -1), {}};
  factors.judged = factors.value.attr("unsqueeze")(-2);
  factors.values = parts[batch.rule == kSvd].attr("unsqueeze")(-2);
  factors.computed = parts;
  return factors;
}

Factors factor(Batch& batch, Target& target) {
  if (batch.rule >= kEigh) return decompose(batch, target);
  Factors factors;
  if (batch.rule == kSolve) {
    const py::tuple lu = linalg("lu_factor_ex")(batch.matrices);
    factors = {{},
               linalg("lu_solve")(lu[0], lu[1], batch.right),
               lu[2].attr("expand")(batch.shape.as_tuple())};
    factors.computed.append(lu[0]), factors.computed.append(lu[1]);
  } else {
    const py::tuple found =
        batch.rule == kInverse
            ? linalg("inv_ex")(batch.matrices)
            : linalg("cholesky_ex")(batch.matrices,
                                    py::arg("upper") = batch.triangle() == Triangle::kUpper);
    factors = {{}, found[0], found[1]};
  }
  factors.info = factors.info.attr("contiguous")();
  return factors;
}

// Leaves in `call.computed` the verdicts, and then the factors.
Result judge(Call& call, Batch& batch, Target& target) {
  Factors factors = factor(batch, target);
  MatrixJob job = batch.job(MatrixStep::kJudge, factors.judged);
  Result result = {factors.value ? factors.value : factors.judged};
  // Detached, since a view could not be changed in place.
  if (batch.right_is_vector) result.value = result.value.attr("squeeze")(-1).attr("detach")();
  job.in[0] = batch.as_stored(batch.matrices, batch.triangle());
  job.is_inverse = batch.rule == kInverse;
  if (job.is_inverse) {
    job.in[0] = batch.describe(batch.matrices);
    job.result = batch.describe(factors.judged).transposed();
  }
  py::object lu, scratch;
  if (batch.right) {
    job.in[1] = batch.as_stored(batch.right),
    job.factors = batch.describe(lu = factors.computed[0]);
    scratch = new_empty(batch.matrices, appended(batch.shape, 2, batch.rows));
    job.scratch = batch.describe(scratch);
  }
  if (factors.info) job.info = fresh_view(factors.info).as<int32_t>();
  if (call.with_mask) job.mask = target.output(result.mask = batch.new_flags()).as<bool>();
  if (call.wanted) {
    if (factors.values) job.values = batch.describe(factors.values);
    job.needs_no_zero = batch.rows != batch.columns;
    const py::object verdicts = batch.new_flags();
    job.verdicts = target.output(verdicts).as<bool>();
    if (batch.rule < kEigh) factors.computed.append(result.value);
    factors.computed.insert(0, verdicts), call.computed = py::tuple(factors.computed);
  }
  batch.run(target, job);
  return result;
}

Result matrices_forward(Call& call) {
  Batch batch(call);
  if (is_small(batch)) return small_forward(call, batch);
  batch.prepare_for_torch();
  if (batch.rule != kCholesky) {
    Target target(batch.a.device, &call);
    const Result result = judge(call, batch, target);
    call.settle(target.take());
    return result;
  }
  // Only Python searches for the jitter of a large matrix.
  Target target(batch.a.device);
  Target::log(call);
  if constexpr (kWithCuda) {
    if (target.on_gpu() && cuda::is_capturing(target.launch()))
      call.op.python.attr("refuse_to_wait")();
  }
  target.wait_for_counts();
  const Result result = judge(call, batch, target);
  decline_unless(target.take().total() == 0);
  return result;
}

// The steps and their order are torch's, so that the bits are too.
py::object cholesky_gradient(const Batch& batch, py::object factor, py::object gradient) {
  if (batch.triangle() == Triangle::kUpper)
    factor = transposed(factor), gradient = transposed(gradient);
  py::object lower = product(transposed(factor), gradient).attr("tril")();
  lower = (lower + transposed(lower.attr("tril")(-1))) * py::float_(0.5);
  const py::object solve = linalg("solve_triangular");
  lower = solve(transposed(factor), lower, py::arg("upper") = true, py::arg("left") = true);
  return solve(factor, lower, py::arg("upper") = false, py::arg("left") = false);
}

py::object spectral_gradient(const Batch& batch, Target& target, const py::tuple& computed,
                             py::handle packed) {
  const bool is_svd = batch.rule == kSvd;
  py::object parts[3], by[3];
  int64_t start = 0;
  for (int k = 0; k < 2 + is_svd; ++k) {
    const View part = view(parts[k] = computed[1 + k]);
    const int64_t size = part.count / batch.shape.elements();
    by[k] = packed.attr("narrow")(-1, start, size).attr("reshape")(part.as_tuple()), start += size;
  }
  const auto leading = [&](py::handle x) { return x.attr("narrow")(-1, 0, batch.rank); };
  const py::object u = leading(parts[!is_svd]), by_u = leading(by[!is_svd]);
  const py::object v = is_svd ? leading(transposed(parts[2])) : u;
  const py::object by_v = is_svd ? leading(transposed(by[2])) : by_u;
  py::object values = parts[is_svd].attr("unsqueeze")(-2),
             by_values = by[is_svd].attr("unsqueeze")(-2);
  py::object left = product(transposed(u), by_u),
             right = is_svd ? product(transposed(v), by_v) : left;
  py::object inner = new_empty(left, appended(batch.shape, batch.rank, batch.rank));
  MatrixJob job = batch.job(MatrixStep::kCouple, inner);
  job.in[0] = batch.describe(left), job.values = batch.describe(values);
  job.by_values = batch.describe(by_values);
  if (is_svd) job.in[1] = batch.describe(right);
  py::object reciprocals;
  if (batch.rows != batch.columns)
    job.reciprocals = batch.describe(reciprocals = empty_like(values));
  batch.run(target, job);
  // The longer vectors can also lean out of the space that they span. Those that only complete a
  // basis then lean back by as much.
  const auto lean = [&](py::handle all, py::handle by_all, py::handle within) {
    const int64_t others = view(all).shape[batch.shape.ndim + 1] - batch.rank;
    const auto rest = [&](py::handle x) { return x.attr("narrow")(-1, batch.rank, others); };
    py::object outside = leading(by_all) - product(leading(all), within);
    if (others) outside = outside - product(rest(all), transposed(rest(by_all)), leading(all));
    return outside * reciprocals;
  };
  if (batch.rows > batch.columns)
    return product(product(u, inner) + lean(parts[0], by[0], left), transposed(v));
  if (batch.rows < batch.columns)
    return product(u, product(inner, transposed(v)) +
                          transposed(lean(transposed(parts[2]), transposed(by[2]), right)));
  return product(u, inner, transposed(v));
}

void matrices_backward(Call& call, py::handle gradient, Gradients& found) {
  Batch batch(call);
  if (is_small(batch)) return small_backward(call, batch, gradient, found);
  batch.prepare_for_torch();
  if (!call.computed) {  // a registered op keeps only its inputs
    Target uncounted(batch.a.device);
    if (batch.rule == kCholesky) uncounted.wait_for_counts();
    judge(call, batch, uncounted);
    decline_unless(batch.rule != kCholesky || uncounted.take().total() == 0);
  }
  const py::tuple computed = call.computed;
  Target target(batch.a.device, &call);
  decline_unless(target.input(gradient).has_dtype_of(batch.a));
  const auto as_matrices = [&](py::handle x) {
    return batch.right_is_vector ? x.attr("unsqueeze")(-1)
           : batch.rule >= kEigh ? x.attr("unsqueeze")(-2)
                                 : share(x);
  };
  py::object incoming = as_matrices(gradient);
  const py::object last = computed[computed.size() - 1];
  if (batch.rule == kInverse) {
    found[0] = product(transposed(last), incoming, transposed(last)).attr("neg_")();
  } else if (batch.rule == kSolve) {
    const py::object by_right =
        linalg("lu_solve")(computed[1], computed[2], incoming, py::arg("adjoint") = true);
    if (call.wants(0)) found[0] = product(-by_right, transposed(as_matrices(last)));
    if (call.wants(1)) found[1] = by_right;
  } else {
    found[0] = batch.rule == kCholesky ? cholesky_gradient(batch, last, incoming)
                                       : spectral_gradient(batch, target, computed, gradient);
  }
  const py::object verdicts = computed[0].attr("contiguous")();
  for (int k = 0; k < call.inputs; ++k) {
    if (!found[k]) continue;
    MatrixJob job = batch.job(MatrixStep::kFinish, found[k]);
    job.in[0] = batch.as_stored(incoming), job.verdicts = target.input(verdicts).as<bool>();
    batch.run(target, job);
    if (k == 1 && batch.right_is_vector) found[k] = found[k].attr("squeeze")(-1);
    const View given = view(call.input(k));
    if (!given.has_shape_of(fresh_view(found[k])))
      found[k] = sum_to(call, target, found[k].attr("contiguous")(), given, call.input(k));
  }
  call.settle(target.take());
}

}  // namespace

const Family kMatrices = {"matrices",
                          3,
                          matrices_forward,
                          matrices_backward,
                          {"inv", "solve", "cholesky", "eigh", "svd"}};

}  // namespace numguard::bindings
