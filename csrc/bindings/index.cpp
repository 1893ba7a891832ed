#include <array>

#include "bindings/plan.h"
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

using IndexPlan = Plan<kIndexOperands>;

IndexJob start_job(Move move, bool wrap, bool clip, py::handle padding, size_t indices) {
  if (indices == 0 || indices > kMaxIndices) throw_unreadable();
  IndexJob job = {};
  job.move = move, job.indices = indices;
  job.rule = {wrap, clip, !padding.is_none(), padding.is_none() ? 0 : padding.cast<int64_t>()};
  return job;
}

// Lines index `k` up with the dimensions that the plan has so far.
void attach_index(IndexJob& job, IndexPlan& plan, int k, const View& index) {
  require(index.dtype == DType::kInt64 || index.dtype == DType::kInt32, "int32 or int64 indices");
  job.data[kIndex + k] = index.data, job.is_int64[k] = index.dtype == DType::kInt64;
  plan.broadcast(kIndex + k, index);
}

bool same_index_along(const IndexPlan::Dim& dim) {
  return std::all_of(dim.stride.begin() + kIndex, dim.stride.end(),
                     [](int64_t stride) { return stride == 0; });
}

// The job that counts bad indices, and writes `mask` if it has data. `job` brings the rule and the
// sizes; `sizes`, if it has data, has one for each element instead.
IndexJob check_job(IndexJob job, const View* indices, const View& sizes, const View& mask) {
  IndexPlan plan;
  for (int dim = 0; dim < indices[0].ndim; ++dim) plan.add(indices[0].shape[dim]);
  for (int k = 0; k < job.indices; ++k) attach_index(job, plan, k, indices[k]);
  require(!mask.data || mask.has_shape_of(indices[0]), "a mask of the index's shape");
  require(!sizes.data || sizes.dtype == DType::kInt64, "int64 sizes");
  plan.broadcast(kSizes, sizes), job.data[kSizes] = sizes.data;
  plan.broadcast(kMask, mask), job.data[kMask] = mask.data;
  job.move = Move::kCheck;
  // An index that was expanded is read once, and counted as often as it stands.
  job.weight = plan.take_innermost(
      [](const IndexPlan::Dim& dim) { return dim.stride == decltype(dim.stride){}; });
  job.loop = plan.loop();
  return job;
}

std::array<View, kMaxIndices> index_views(const Target& target, const py::sequence& indices) {
  std::array<View, kMaxIndices> views;
  for (size_t k = 0; k < indices.size(); ++k) views[k] = target.input(indices[k]);
  return views;
}

// `sizes` is a tuple with an int for each index, or a tensor with one for each element.
py::object check_indices(py::handle where, const py::sequence& indices, py::handle sizes, bool wrap,
                         py::handle padding, py::handle mask) {
  const Target target(where);
  IndexJob job = start_job(Move::kCheck, wrap, false, padding, indices.size());
  const auto views = index_views(target, indices);
  const bool per_element = !py::isinstance<py::tuple>(sizes);
  for (int k = 0; !per_element && k < job.indices; ++k)
    job.size[k] = std::max<int64_t>(sizes[py::int_(k)].cast<int64_t>(), 0);
  if (views[0].count == 0) return py::none();
  return target.run(
      check_job(job, views.data(), per_element ? target.input(sizes) : View(), target.output(mask)),
      views[0].count);
}

// Moves between `flat` and `table`, whose dimensions from `dim` on the indices replace. With
// `pointwise` the one index has the shape of `flat`, as in gather; otherwise its dimensions stand
// in `flat` where the indexed ones were, as in index_select.
// With `counts`, each bad index is counted once.
py::object move_rows(py::handle where, int move, py::handle table_tensor, py::handle flat_tensor,
                     const py::sequence& indices, int dim, bool pointwise, bool wrap, bool clip,
                     py::handle padding, py::handle fill, py::handle mask, bool counts) {
  const Target target(where);
  IndexJob job = start_job(static_cast<Move>(move), wrap, clip, padding, indices.size());
  const bool reads = job.move == Move::kGather, copies = reads || job.move == Move::kAssign;
  const View table = target.input(table_tensor),
             flat = reads ? target.output(flat_tensor) : target.input(flat_tensor);
  const auto views = index_views(target, indices);
  const View &first = views[0], flags = target.output(mask);
  const int index_end = pointwise ? flat.ndim : dim + first.ndim,
            table_shift = pointwise ? 0 : job.indices - first.ndim;
  require(dim >= 0 && dim + job.indices <= table.ndim && flat.ndim + table_shift == table.ndim,
          "dimensions that match");
  require(flat.dtype == table.dtype && flat.item_size == table.item_size, "one dtype");
  const bool computable = is_arithmetic_float(table.dtype) ||
                          (table.dtype >= DType::kInt64 && table.dtype <= DType::kBool);
  if (!copies && (!computable || (table.parts == 2 && job.move != Move::kSum))) throw_unreadable();

  // The reference reads everything before it writes, so it can take operands that overlap.
  const auto meets_table = [&](const View& other) { return table.may_overlap(other); };
  if (!reads && (table.may_overlap_itself() || meets_table(flat) ||
                 std::any_of(views.begin(), views.end(), meets_table)))
    throw_unreadable();

  IndexPlan plan;
  for (int i = 0; i < index_end; ++i) plan.add(flat.shape[i]);
  for (int k = 0; k < job.indices; ++k) {
    attach_index(job, plan, k, views[k]);
    job.size[k] = table.shape[dim + k], job.table_stride[k] = table.stride[dim + k];
  }
  for (int i = index_end; i < flat.ndim; ++i) plan.add(flat.shape[i]);
  for (int i = 0; i < flat.ndim; ++i) {
    plan[i].stride[kFlat] = flat.stride[i];
    if (pointwise ? i == dim : i >= dim && i < index_end) continue;
    const int own = i < dim ? i : i + table_shift;
    require(flat.shape[i] <= table.shape[own], "a table as large as its index");
    plan[i].stride[kTable] = table.stride[own];
  }

  const int64_t row = plan.take_innermost([&](const IndexPlan::Dim& inner) {
    return same_index_along(inner) && inner.stride[kTable] == table.item_size &&
           inner.stride[kFlat] == table.item_size;
  });
  job.loop = plan.loop();
  job.data[kTable] = table.data, job.data[kFlat] = flat.data;
  job.row_bytes = row * table.item_size, job.item_size = table.item_size / table.parts,
  job.dtype = table.dtype;
  // The move always tests its own indices. It also counts them if it meets each exactly once.
  const int64_t weight = pointwise ? row : 1;
  const bool checks_apart =
      flags.data || (counts && (flat.count == 0 || job.loop.count * weight != first.count));
  job.weight = counts && !checks_apart ? weight : 0;
  read_fill(fill, table.item_size, job.fill);
  if constexpr (kWithCuda) {
    if (target.on_gpu() && !cuda::can_run(job)) throw_unreadable();
  }
  const py::object found = flat.count > 0 ? target.run(job, flat.count) : py::none();
  if (!checks_apart || first.count == 0) return found;
  return target.run(check_job(job, views.data(), View(), flags), first.count);
}

}  // namespace

void define_index(py::module_& module) {
  module.def("check_indices", check_indices);
  module.def("move_rows", move_rows);
}

}  // namespace numguard::bindings
