// The one option is fill. The inputs are the queries, the map's coordinates and slots, and the
// features to read, or None for the rows themselves.
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

CoordinateJob start_job(const Target& target, const View& keys, py::handle slots,
                        const View& queries, int64_t stride) {
  const View table = target.input(slots);
  target.claim(keys), target.claim(queries);
  require(keys.ndim == 2 && keys.dtype == DType::kInt32 && keys.is_contiguous() &&
              keys.shape[0] < INT32_MAX,
          "int32 coordinates");
  require(keys.shape[1] > 0 && keys.shape[1] <= kMaxCoordinateWidth, "1 to 8 numbers a coordinate");
  require(table.dtype == DType::kInt32 && table.is_contiguous() && table.count > keys.shape[0],
          "more slots than coordinates");
  decline_unless(queries.shape[queries.ndim - 1] == keys.shape[1] &&
                 (queries.dtype == DType::kInt32 || queries.dtype == DType::kInt64));
  CoordinateJob job = {};
  job.slots = table.as<uint32_t>(), job.capacity = table.count;
  while (job.row_mask < keys.shape[0]) job.row_mask = 2 * job.row_mask + 1;
  job.coordinates = keys.as<int32_t>(), job.width = keys.shape[1];
  job.queries = queries.data, job.queries_are_int64 = queries.dtype == DType::kInt64;
  job.count = queries.count / job.width, job.query_stride = stride;
  job.coordinate_stride = queries.stride[queries.ndim - 1];
  return job;
}

Result lookup_forward(Call& call) {
  decline_unless(call.inputs == 4 && !(call.is_eager && call.wanted));
  py::object query_tensor = share(call.input(0));
  View queries = view(query_tensor);
  decline_unless(queries.ndim > 0);
  const Shape shape(queries.shape, queries.end() - 1);
  int64_t stride;
  while (!queries.is_walked_evenly(queries, 0, shape.ndim, stride))
    queries = view(query_tensor = query_tensor.attr("contiguous")());
  const View keys = view(call.input(1));
  Target target(keys.device, &call);
  CoordinateJob job = start_job(target, keys, call.input(2), queries, stride);
  Result result;
  if (const py::handle features = call.input(3); features.is_none()) {
    result.value = new_empty(query_tensor, shape, dtype_object(DType::kInt64));
    job.rows = target.output(result.value).as<int64_t>();
  } else {
    const View from = target.input(features);
    int64_t step = 0;
    decline_unless(from.ndim > 0 && from.shape[0] == keys.shape[0] &&
                   from.is_walked_evenly(from, 1, from.ndim, step));
    const int64_t row = Shape(from.shape + 1, from.end()).elements();
    decline_unless(from.count == 0 || row == 1 || step == from.item_size);
    const View to = target.output(
        result.value = new_empty(features, Shape(shape).append(from.shape + 1, from.end())));
    job.features = from.data, job.feature_stride = from.stride[0];
    job.out = to.count ? to.data : nullptr, job.row_bytes = row * from.item_size;
    read_fill(call, call.option(0), features, from, job.fill);
  }
  if (call.with_mask) result.mask = new_empty(query_tensor, shape, dtype_object(DType::kBool));
  job.mask = target.output(result.mask).as<bool>();
  target.run(job, 16 * job.count);
  call.settle(target.take());
  if (target.defers() && job.count > 0) {
    Probes probes(shape);
    View axis = queries;
    --axis.ndim;
    for (int i = 0; i < job.width; ++i, axis.data += job.coordinate_stride) probes.add(axis);
    probes.add(keys.shape[0]);
    target.defer(probes.job());
  }
  return result;
}

// Inserts coordinates into zeroed slots. Returns whether they all differ.
py::object insert_keys(py::handle slots, py::handle coordinates) {
  return unless_declined([&] {
    const View keys = view(coordinates);
    Target target(keys.device);
    CoordinateJob job = start_job(target, keys, slots, keys, keys.stride[0]);
    job.builds = true;
    target.wait_for_counts();
    target.run(job, 16 * job.count);
    return py::bool_(target.take().total() == 0);
  });
}

}  // namespace

const Family kLookup = {"lookup", 1, lookup_forward, nullptr, {}};

void define_coordinates(py::module_& module) { module.def("insert_keys", insert_keys); }

}  // namespace numguard::bindings
