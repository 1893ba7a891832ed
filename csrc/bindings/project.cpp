#include "bindings/plan.h"
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

// The order of a job's camera arguments, and of their gradients.
enum Argument {
  kFocalArgument,
  kCentreArgument,
  kMatrixArgument,
  kPoseArgument,
  kLensArgument,
  kLimitArgument,
  kArguments
};

// The first `batch_dims` dimensions of `shape` count cameras, and the rest but the last, points.
// Raises Unreadable if either group cannot be walked with one stride.
PointArray point_array(const View& view, const View& shape, int batch_dims) {
  if (!view.data) return {};
  require(view.ndim == shape.ndim && view.dtype == shape.dtype, "points of one rank and dtype");
  const auto stride_over = [&](int begin, int end) {
    Plan<1> plan;
    for (int dim = begin; dim < end; ++dim) {
      require(view.shape[dim] == shape.shape[dim] || view.shape[dim] == 1, "points that broadcast");
      plan.add(shape.shape[dim]).stride[0] = view.stride[dim];
    }
    const Loop<1> loop = plan.loop();
    if (loop.ndim > 1) throw_unreadable();
    return loop.stride[0][0];
  };
  return {view.data, stride_over(0, batch_dims), stride_over(batch_dims, view.ndim - 1),
          view.stride[view.ndim - 1]};
}

// A camera argument is contiguous, with a row of `width` numbers for each camera or one for all.
void place_slots(SlotArray* slots, int argument, const View& view, int64_t cameras) {
  const int matrix_dims = argument == kMatrixArgument || argument == kPoseArgument ? 2 : 1;
  require(view.ndim >= matrix_dims && view.is_contiguous(), "contiguous cameras");
  const int64_t columns = view.shape[view.ndim - 1],
                rows = matrix_dims == 2 ? view.shape[view.ndim - 2] : 1;
  constexpr int kMostColumns[] = {2, 2, 4, 4, kLensCoefficients, 1};
  require(columns <= kMostColumns[argument], "cameras of a known form");
  require(view.count == rows * columns || view.count == cameras * rows * columns,
          "a row for each camera");
  const int64_t stride = view.count == rows * columns ? 0 : rows * columns * view.item_size;
  constexpr int kFirstSlot[] = {kFocalX, kCentreX, kMatrix, kPose, kLens, kFoldLimit};
  constexpr int kColumnStep[] = {kFocalY - kFocalX, kCentreY - kCentreX, 1, 1, 1, 1};
  for (int row = 0; row < std::min<int64_t>(rows, 3); ++row) {
    for (int column = 0; column < columns; ++column) {
      slots[kFirstSlot[argument] + 4 * row + column * kColumnStep[argument]] = {
          view.data + (row * columns + column) * view.item_size, stride};
    }
  }
}

DType arithmetic_type(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

// With `incoming` this is the backward pass, and `out` and `camera_gradients` take the gradients.
py::object project(py::handle where, py::handle points, const py::tuple& camera, int batch_dims,
                   bool fisheye, double eps, double near, double fill, py::handle out,
                   py::handle mask, py::handle incoming, const py::tuple& camera_gradients,
                   py::handle scratch) {
  const Target target(where);
  const View in = target.input(points), result = target.output(out),
             gradient = target.optional(incoming);
  ProjectJob job = {};
  job.backward = !incoming.is_none();
  const View& shape = job.backward ? gradient : result;
  require(is_arithmetic_float(in.dtype) && in.parts == 1 && in.ndim > batch_dims &&
              in.shape[in.ndim - 1] == 3,
          "points in 3D");
  if (shape.count == 0) throw_unreadable();
  job.dtype = in.dtype, job.eps = eps, job.near = near, job.fill = fill;
  job.in = point_array(in, shape, batch_dims);
  job.out = point_array(result, shape, batch_dims);
  job.incoming = point_array(gradient, shape, batch_dims);
  job.cameras = job.points = 1;
  for (int dim = 0; dim + 1 < shape.ndim; ++dim)
    (dim < batch_dims ? job.cameras : job.points) *= shape.shape[dim];
  const int64_t width = shape.shape[shape.ndim - 1], total = job.cameras * job.points;
  require((width == 2 || width == 3) &&
              (!result.data ||
               (result.is_contiguous() && result.count == total * (job.backward ? 3 : width))),
          "a contiguous result");
  const View flags = target.output(mask);
  require(!flags.data || flags.count == total, "a mask entry for each point");
  job.mask = flags.as<bool>();

  bool given[kArguments] = {};
  for (int argument = 0; argument < kArguments; ++argument) {
    const auto place = [&](SlotArray* slots, py::handle tensor) {
      if (tensor.is_none()) return false;
      const View view = target.input(tensor);
      require(view.dtype == arithmetic_type(job.dtype), "cameras in the type of the arithmetic");
      place_slots(slots, argument, view, job.cameras);
      return true;
    };
    given[argument] = place(job.slots, camera[argument]);
    if (job.backward && argument < kLimitArgument)
      job.form.camera_gradients |= place(job.slot_gradients, camera_gradients[argument]);
  }
  job.form.has_pose = given[kPoseArgument], job.form.keep_depth = width == 3;
  job.form.intrinsics = given[kMatrixArgument]  ? Intrinsics::kMatrix
                        : given[kFocalArgument] ? Intrinsics::kFocal
                                                : Intrinsics::kNone;
  job.form.lens = fisheye ? Lens::kFisheye : given[kLensArgument] ? Lens::kPinhole : Lens::kNone;

  const View sums = target.optional(scratch);
  if constexpr (kWithCuda) {
    require(!target.on_gpu() || !job.form.camera_gradients ||
                sums.count >= cuda::project_scratch(job.cameras, job.points),
            "its scratch");
  }
  return target.run(job, 3 * total, sums.as<double>());
}

py::object fold_limits(py::handle where, py::handle distortion, bool fisheye, py::handle out) {
  const Target target(where);
  const View coefficients = target.input(distortion), limits = target.output(out);
  require(coefficients.ndim > 0 && coefficients.is_contiguous() &&
              coefficients.dtype == arithmetic_type(limits.dtype),
          "contiguous coefficients");
  const int width = coefficients.shape[coefficients.ndim - 1];
  require(width <= kLensCoefficients && limits.count * width == coefficients.count &&
              limits.dtype == coefficients.dtype,
          "a limit for each camera");
  const FoldJob job = {fisheye ? Lens::kFisheye : Lens::kPinhole,
                       limits.dtype == DType::kFloat64,
                       coefficients.data,
                       limits.data,
                       width,
                       limits.count};
  return target.run(job, 1024 * limits.count);
}

}  // namespace

void define_project(py::module_& module) {
  module.def("project", project);
  module.def("fold_limits", fold_limits);
  if constexpr (kWithCuda) module.def("project_scratch", cuda::project_scratch);
}

}  // namespace numguard::bindings
