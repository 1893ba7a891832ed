// Options: model, eps, near, fill, keep_depth, max_angle and image_size. The inputs are the points,
// camera, princpt, pose and distortion; for the inverse, pixels come first and their depth last. A
// part of the camera may be None.
#include <cmath>

#include "bindings/camera_argument.h"
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

constexpr int kCameraInputs = 4, kDepthInput = 1 + kCameraInputs;

// Root finding takes longer than a small call, and a program seldom changes its lens.
double fold_limit_on_host(int lens, const double* coefficients) {
  static struct {
    int lens = kNoLens;
    double coefficients[kLensCoefficients], limit;
  } last;
  if (lens != last.lens ||
      !std::equal(coefficients, coefficients + kLensCoefficients, last.coefficients)) {
    std::copy_n(coefficients, kLensCoefficients, last.coefficients);
    last.lens = lens, last.limit = fold_limit(lens, coefficients);
  }
  return last.limit;
}

// A pinhole with no coefficients has no lens.
int find_lens(py::handle model, int coefficients) {
  decline_unless(PyUnicode_Check(model.ptr()));
  const auto is = [&](const char* name) {
    return !PyUnicode_CompareWithASCIIString(model.ptr(), name);
  };
  if (coefficients == 0 && is("pinhole")) return kNoLens;
  for (const LensModel& each : kLensModels) {
    if (each.widths >> coefficients & 1 && is(each.name)) return &each - kLensModels;
  }
  throw Declined();
}

class ProjectCall {
 public:
  py::object points_tensor, depth_tensor;
  View points, depth;
  CameraArgument camera[kCameraInputs];
  Shape shape;  // of the result, but for its last dimension
  int batch_dims = 0;
  ProjectJob job = {};

  explicit ProjectCall(const Call& call) : call_(call) {
    job.inverse = call.op.rule == 1, job.backward = call.backward;
    decline_unless(call.inputs == kDepthInput + job.inverse);
    points = view(points_tensor = share(call.input(0)));
    decline_unless(points.is_real_float() && points.ndim > 0 &&
                   points.shape[points.ndim - 1] == job.in_width() && points.count &&
                   (given(0) || !given(1)));
    job.dtype = points.dtype, shape.append(points.shape, points.end() - 1);
    if (job.inverse && !call.input(kDepthInput).is_none()) read_depth();
    const Part parts[] = {given(1) ? kFocalPart : kMatrixPart, kCentrePart, kPosePart, kLensPart};
    for (int k = 0; k < kCameraInputs; ++k) {
      if (given(k)) camera[k].read(call.input(1 + k), parts[k]), line_up(camera[k].batch());
    }
    read_options();
    const View &focal = camera[0].view, &centre = camera[1].view;
    const bool is_ambiguous = given(1) && centre.ndim > 1 && centre.shape[0] == 2 &&
                              focal.ndim == 1 && focal.shape[0] == 2;
    decline_unless(!is_ambiguous);
    if (job.form.intrinsics == Intrinsics::kMatrix) require_usable_matrix();
    if (given(2)) require_usable_pose();
    job.in_double = job.dtype == DType::kFloat64 || (given(2) && camera[2].needs_double()) ||
                    (given(0) && job.form.lens == kNoLens && camera[0].needs_double());
    job.cameras = Shape(shape.shape, shape.shape + batch_dims).elements();
    decline_unless(job.cameras > 0);
    job.points = shape.elements() / job.cameras;
  }

  bool given(int k) const { return !call_.input(1 + k).is_none(); }
  DType arithmetic_type() const { return job.in_double ? DType::kFloat64 : DType::kFloat32; }
  Shape with_last(int64_t width) const { return Shape(shape).append(width); }

  // The kernels take one stride between cameras and one between points. `tensor` may be replaced.
  PointArray point_array(py::object& tensor, View view) const {
    const Shape whole = with_last(view.shape[view.ndim - 1]);
    view = view.expanded(whole);
    PointArray array = {view.data, 0, 0, view.stride[view.ndim - 1]};
    if (view.is_walked_evenly(whole, 0, batch_dims, array.camera_stride) &&
        view.is_walked_evenly(whole, batch_dims, shape.ndim, array.point_stride))
      return array;
    if (&tensor == &depth_tensor) tensor = tensor.attr("reshape")(depth.as_tuple());
    tensor = tensor.attr("expand")(whole.as_tuple()).attr("contiguous")();
    return point_array(tensor, bindings::view(tensor));
  }

  void run(Target& target, py::object out) {
    job.in = point_array(points_tensor, points);
    if (out) job.out = point_array(out, target.output(out));
    if (depth_tensor) target.claim(depth), job.depth = point_array(depth_tensor, depth);
    job.constant[kFoldLimit] = kInfinity,
    job.constant[kLastRow + 3] = job.constant[kLastPoseRow + 3] = 1;
    for (int k = 0; k < kCameraInputs; ++k) {
      if (given(k)) place(target, camera[k]);
    }
    if (given(3)) find_fold_limits(target);
    target.run_with_scratch(job, 3 * job.cameras * job.points, points_tensor);
  }

  // The part's shape, with its batch made as long as that of all cameras.
  Shape took_part(const CameraArgument& argument) const {
    Shape padded = argument.batch();
    while (padded.ndim < batch_dims) padded.append(1);
    return padded.append(argument.view.end() - argument.own_dims(), argument.view.end());
  }

 private:
  // One number for each pixel, with or without a last dimension of 1.
  void read_depth() {
    depth = view(depth_tensor = share(call_.input(kDepthInput)));
    if (depth.ndim < points.ndim) depth = depth.unsqueezed(depth.ndim);
    decline_unless(depth.has_dtype_of(points) && depth.ndim <= points.ndim && depth.count &&
                   depth.shape[depth.ndim - 1] == 1);
    shape.broadcast(Shape(depth.shape, depth.end() - 1));
  }

  void read_options() {
    ProjectForm& form = job.form;
    const py::handle model = call_.option(0), angle = call_.option(5), size = call_.option(6);
    form.lens = find_lens(model, given(3) ? camera[3].columns() : 0);
    form.is_wide = form.lens != kNoLens && kLensModels[form.lens].is_wide;
    form.has_pose = given(2), form.gradient_wanted = call_.wanted;
    form.has_depth = job.inverse ? bool(depth_tensor) : as_flag(call_.option(4));
    form.intrinsics = given(1)   ? Intrinsics::kFocal
                      : given(0) ? Intrinsics::kMatrix
                                 : Intrinsics::kNone;
    job.eps = as_number(call_.option(1)), job.fill = as_number(call_.option(3));
    job.near = call_.option(2).is_none() ? -kInfinity : as_number(call_.option(2));
    decline_unless(job.eps >= 0 && job.near < kInfinity &&
                   std::abs(job.fill) <= range_of<double>(job.dtype).largest);

    const bool is_panorama = is_text(model, NG_NAME("equirectangular"));
    const double widest = angle.is_none() ? M_PI : as_number(angle);
    decline_unless(widest > 0 && (form.is_wide || angle.is_none()));
    form.sees_behind = is_panorama || !angle.is_none();
    job.least_cosine = widest < M_PI ? std::cos(widest) : -2;
    if (form.is_wide && !form.sees_behind && !job.inverse) job.near = std::max(job.near, 0.0);

    if (size.is_none()) return;
    decline_unless(is_sequence(size) && PySequence_Fast_GET_SIZE(size.ptr()) == 2);
    job.width = as_number(PySequence_Fast_GET_ITEM(size.ptr(), 0));
    job.height = as_number(PySequence_Fast_GET_ITEM(size.ptr(), 1));
    decline_unless(job.width > 0 && job.height > 0);
    const bool hides_behind =
        call_.option(2).is_none() && !form.sees_behind && (form.has_depth || !job.inverse);
    job.nearest_seen = hides_behind ? 0 : -kInfinity;
    form.has_image_size = !is_panorama || given(0);
    if (form.has_image_size) return;
    form.intrinsics = Intrinsics::kFocal;  // a panorama fills its image
    job.constant[kFocalX] = job.width / (2 * M_PI), job.constant[kCentreX] = job.width / 2;
    job.constant[kFocalY] = job.height / M_PI, job.constant[kCentreY] = job.height / 2;
  }

  void line_up(const Shape& batch) {
    decline_unless(batch.ndim <= shape.ndim);
    Shape leading(shape.shape, shape.shape + batch.ndim);
    leading.broadcast(batch);
    std::copy_n(leading.shape, batch.ndim, shape.shape);
    batch_dims = std::max(batch_dims, batch.ndim);
  }

  // On a GPU looking would wait, so there the kernel marks the points invalid.
  void require_usable_matrix() const {
    const CameraArgument& matrix = camera[0];
    const bool bends = job.form.lens != kNoLens;
    decline_unless(!bends || matrix.rows() == matrix.columns());
    if (!matrix.view.in_host_memory || call_.backward || (!bends && matrix.rows() == 3)) return;
    matrix.for_each_camera([&](auto number) {
      Camera<double> one = {};
      one.slot[kLastRow + 3] = one.slot[kLastPoseRow + 3] = 1;
      matrix.for_each_slot(
          [&](int slot, int row, int column) { one.slot[slot] = number(row, column); });
      bends ? one.inspect<kOnlyPinhole>(job.form) : one.inspect<kNoLenses>(job.form);
      if (one.usable || one.probe != 0) return;
      py::list numbers;
      for (int k = 0; k < 16; ++k) numbers.append(one.slot[kMatrix + k]);
      call_.op.python.attr("refuse_matrix")(numbers);
    });
  }

  void require_usable_pose() const {
    const CameraArgument& pose = camera[2];
    if (!pose.view.in_host_memory || call_.backward || pose.rows() == 3) return;
    pose.for_each_camera([&](auto number) {
      const double row[] = {number(3, 0), number(3, 1), number(3, 2), number(3, 3)};
      if (!ends_a_pose(row) && is_finite(row[0] + row[1] + row[2] + row[3]))
        call_.op.python.attr("refuse_pose")(row[0], row[1], row[2], row[3]);
    });
  }

  void place(const Target& target, CameraArgument& argument) {
    const bool is_single = argument.batch().ndim == 0, is_on_host = argument.view.device == kHost;
    if constexpr (kWithCuda) {
      if (argument.tensor && is_on_host && target.on_gpu() && cuda::is_capturing(target.launch()))
        call_.op.python.attr("refuse_host_camera")(int(argument.part));
    }
    if (is_single && is_on_host) {
      return argument.for_each_slot([&](int slot, int row, int column) {
        job.constant[slot] = load_float<double>(argument.address(row, column), argument.view.dtype);
      });
    }
    const Shape padded = took_part(argument);
    int64_t stride = 0;
    const auto is_even = [&] {
      View batched = argument.view;
      for (int dim = argument.batch().ndim; dim < batch_dims; ++dim)
        batched.shape[dim] = 1, batched.stride[dim] = 0;
      return batched.is_walked_evenly(shape, 0, batch_dims, stride);
    };
    CameraArgument moved;
    const CameraArgument* from = &argument;
    if (!argument.tensor || argument.view.device != target.device() || !is_even()) {
      decline_unless(bool(argument.tensor));
      const Shape cameras(shape.shape, shape.shape + batch_dims);
      held_.push_back(call_.op.python.attr("for_kernel")(argument.tensor, padded.as_tuple(),
                                                         cameras.as_tuple(), points_tensor));
      moved.read(held_.back(), argument.part), from = &moved;
      stride = job.cameras > 1 ? moved.rows() * moved.columns() * moved.view.item_size : 0;
    }
    from->for_each_slot([&](int slot, int row, int column) {
      job.slots[slot] = {from->address(row, column), stride}, job.stored[slot] = from->view.dtype;
    });
  }

  void find_fold_limits(Target& target) {
    const SlotArray* const lens = job.slots + kLens;
    const DType dtype = arithmetic_type();
    if (!lens->data) {
      double rounded[kLensCoefficients];
      for (int i = 0; i < kLensCoefficients; ++i)
        rounded[i] =
            dtype == DType::kFloat64 ? job.constant[kLens + i] : float(job.constant[kLens + i]);
      return void(job.constant[kFoldLimit] = fold_limit_on_host(job.form.lens, rounded));
    }
    const int64_t count = lens->stride ? job.cameras : 1;
    held_.push_back(new_empty(points_tensor, Shape().append(count), dtype_object(dtype)));
    char* const limits = fresh_view(held_.back()).data;
    target.run(FoldJob{job.form.lens, dtype, job.stored[kLens], lens->data, limits,
                       int(camera[3].columns()), count, lens->stride, lens[1].data - lens->data},
               1024 * count);
    job.slots[kFoldLimit] = {limits, lens->stride ? float_size(dtype) : 0},
    job.stored[kFoldLimit] = dtype;
  }

  const Call& call_;
  std::vector<py::object> held_;
};

Result project_forward(Call& call) {
  ProjectCall project(call);
  Target target(project.points.device, &call);
  const Shape shape = project.with_last(project.job.result_width());
  const bool as_input = project.points.has_shape_of(shape) && project.points.is_contiguous();
  Result result = {as_input ? empty_like(call.input(0)) : new_empty(call.input(0), shape)};
  if (call.with_mask)
    result.mask = new_empty(result.value, project.shape, dtype_object(DType::kBool));
  project.job.mask = target.output(result.mask).as<bool>();
  project.run(target, result.value);
  call.settle(target.take());
  return result;
}

void project_backward(Call& call, py::handle gradient, Gradients& found) {
  ProjectCall project(call);
  ProjectJob& job = project.job;
  Target target(project.points.device, &call);
  py::object incoming = share(gradient);
  const View given = target.input(incoming);
  decline_unless(given.has_dtype_of(project.points) &&
                 given.has_shape_of(project.with_last(job.result_width())));
  job.incoming = project.point_array(incoming, given);
  if (call.wants(0)) found[0] = new_empty(gradient, project.with_last(job.in_width()));
  if (py::object& by_depth = found[kDepthInput]; call.wants(kDepthInput)) {
    by_depth = new_empty(gradient, project.shape);
    job.by_depth =
        project.point_array(by_depth, target.output(by_depth).unsqueezed(project.shape.ndim));
  }
  for (int k = 0; k < kCameraInputs; ++k) {
    if (!call.wants(1 + k)) continue;
    const CameraArgument& argument = project.camera[k];
    const int64_t columns = argument.part == kFocalPart ? 2 : argument.columns();
    Shape shape(project.shape.shape, project.shape.shape + project.batch_dims);
    if (argument.own_dims() == 2) shape.append(argument.rows());
    found[1 + k] =
        new_empty(gradient, shape.append(columns), dtype_object(project.arithmetic_type()));
    const View sums = fresh_view(found[1 + k]);
    argument.for_each_slot([&](int slot, int row, int column) {
      job.slot_gradients[slot] = {sums.data + (row * columns + column) * sums.item_size,
                                  argument.rows() * columns * sums.item_size};
    });
    job.form.camera_gradients = true;
  }
  project.run(target, found[0]);
  for (int k = 0; k < call.inputs; ++k) {
    if (!found[k]) continue;
    const Shape shape = k == 0             ? Shape(project.points)
                        : k == kDepthInput ? Shape(project.depth.shape, project.depth.end() - 1)
                                           : project.took_part(project.camera[k - 1]);
    found[k] = sum_to(call, target, found[k], shape, call.input(k));
  }
  call.settle(target.take());
}

// For the reference: a limit for each row of coefficients.
py::object fold_limits(py::handle distortion, int lens) {
  return unless_declined([&] {
    const View k = view(distortion);
    Target target(k.device);
    decline_unless(k.is_real_float() && k.count && k.is_contiguous() && k.ndim > 0 &&
                   k.shape[k.ndim - 1] <= kLensCoefficients);
    const int width = k.shape[k.ndim - 1];
    const py::object limits = new_empty(distortion, Shape(k.shape, k.end() - 1).append(1));
    target.run(FoldJob{lens, k.dtype, k.dtype, k.data, fresh_view(limits).data, width,
                       k.count / width, width * k.item_size, k.item_size},
               128 * k.count);
    return limits;
  });
}

}  // namespace

const Family kProject = {"project", 7, project_forward, project_backward, {"project", "unproject"}};

void define_project(py::module_& module) { module.def("fold_limits", fold_limits); }

}  // namespace numguard::bindings
