#include "bindings/target.h"

namespace numguard::bindings {
namespace {

// Without `queries`, inserts `coordinates` into the zeroed `slots` and counts the duplicates.
// Otherwise writes `rows` and, with `features`, copies their rows to `out`.
py::object coordinates(py::handle where, py::handle slots, py::handle coordinates,
                       py::handle queries, py::handle rows, py::handle features, py::handle out,
                       py::handle fill) {
  const Target target(where);
  CoordinateJob job = {};
  job.builds = queries.is_none();
  const View table = target.input(slots), keys = target.input(coordinates),
             wanted = job.builds ? keys : target.input(queries);
  require(keys.ndim == 2 && keys.dtype == DType::kInt32 && keys.is_contiguous() &&
              keys.shape[0] < INT32_MAX,
          "int32 coordinates");
  require(keys.shape[1] > 0 && keys.shape[1] <= kMaxCoordinateWidth, "1 to 8 numbers a coordinate");
  require(table.dtype == DType::kInt32 && table.is_contiguous() && table.count > keys.shape[0],
          "more slots than coordinates");
  require(wanted.ndim == 2 && wanted.shape[1] == keys.shape[1],
          "queries as wide as the coordinates");
  require(wanted.dtype == DType::kInt32 || wanted.dtype == DType::kInt64, "int32 or int64 queries");
  job.slots = table.as<uint32_t>(), job.capacity = table.count;
  while (job.row_mask < keys.shape[0]) job.row_mask = 2 * job.row_mask + 1;
  job.coordinates = keys.as<int32_t>(), job.width = keys.shape[1];
  job.queries = wanted.data, job.queries_are_int64 = wanted.dtype == DType::kInt64;
  job.count = wanted.shape[0], job.query_stride = wanted.stride[0],
  job.coordinate_stride = wanted.stride[1];
  const View found = target.output(rows);
  require(rows.is_none() || (found.dtype == DType::kInt64 && found.count == job.count),
          "a row for each query");
  job.rows = found.as<int64_t>();

  if (!features.is_none()) {
    const View from = target.input(features), to = target.output(out);
    require(from.ndim == 2 && from.shape[0] == keys.shape[0],
            "a row of features for each coordinate");
    require(to.is_contiguous() && to.item_size == from.item_size &&
                to.count == job.count * from.shape[1],
            "a row for each query");
    if (from.count > 0 && from.shape[1] > 1 && from.stride[1] != from.item_size) throw_unreadable();
    job.features = from.data, job.feature_stride = from.stride[0];
    job.out = to.count ? to.data : nullptr, job.row_bytes = from.shape[1] * from.item_size;
    read_fill(fill, from.item_size, job.fill);
  }
  return target.run(job, 16 * job.count);
}

}  // namespace

void define_coordinates(py::module_& module) { module.def("coordinates", coordinates); }

}  // namespace numguard::bindings
