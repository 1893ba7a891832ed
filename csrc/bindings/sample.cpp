// Options: mode, padding_mode and align_corners. The inputs are the image and the grid.
#include "bindings/target.h"

namespace numguard::bindings {
namespace {

int place_among(py::handle text, std::initializer_list<PyObject*> names) {
  const auto found =
      std::find_if(names.begin(), names.end(), [&](PyObject* name) { return is_text(text, name); });
  decline_unless(found != names.end());
  return found - names.begin();
}

py::object contiguous_copy(py::handle tensor) {
  return tensor.attr("clone")(py::arg("memory_format") =
                                  py::module_::import("torch").attr("contiguous_format"));
}

// On the CPU a pack takes places in turn, so those of an image must be one stride apart. The copy
// costs little beside the sampling.
void line_up_places(py::object& tensor, View& found, int first_dim, int dims) {
  int64_t step;
  if (found.device == kHost && !found.is_walked_evenly(found, first_dim, first_dim + dims, step))
    found = view(tensor = contiguous_copy(tensor));
}

class SampleCall {
 public:
  py::object image_tensor, grid_tensor;
  View image, grid;
  Shape result;
  SampleJob job = {};

  explicit SampleCall(const Call& call) {
    decline_unless(call.inputs == 2);
    image = view(image_tensor = share(call.input(0))),
    grid = view(grid_tensor = share(call.input(1)));
    job.backward = call.backward, job.dtype = image.dtype, job.dims = image.ndim - 2;
    job.interpolation = Interpolation(
        place_among(call.option(0), {NG_NAME("bilinear"), NG_NAME("nearest"), NG_NAME("bicubic")}));
    job.padding = Padding(
        place_among(call.option(1), {NG_NAME("zeros"), NG_NAME("border"), NG_NAME("reflection")}));
    job.corners = !call.option(2).is_none() && as_flag(call.option(2));
    decline_unless(image.is_real_float() && grid.has_dtype_of(image) &&
                   grid.device == image.device && image.count && grid.count);
    decline_unless(
        (job.dims == 2 || (job.dims == 3 && job.interpolation != Interpolation::kCubic)) &&
        grid.ndim == image.ndim && grid.shape[0] == image.shape[0] &&
        grid.shape[grid.ndim - 1] == job.dims && image.shape[1] <= INT32_MAX);
    // The CPU's autocast widens both.
    if (call.is_eager && image.item_size == 2 && image.in_host_memory)
      decline_unless(!ask(torch.is_autocast_enabled, py::handle(NG_NAME("cpu"))));
    job.images = image.shape[0], job.channels = image.shape[1];
    job.grid_width = grid.shape[job.dims];
    result.append(image.shape, image.shape + 2).append(grid.shape + 1, grid.end() - 1);
    // Offsets within a channel are 32 bits, and not negative.
    if (!fits(image)) make_image_contiguous();
    line_up_places(grid_tensor, grid, 1, job.dims);
  }

  void make_image_contiguous() {
    decline_unless(fits(image = view(image_tensor = contiguous_copy(image_tensor))));
  }

  void run(Target& target, const View& values, const View& by_image) {
    Plan<kSampleOperands> plan;
    plan.add(grid.shape[0]).stride = {grid.stride[0], values.stride[0], image.stride[0],
                                      by_image.data ? by_image.stride[0] : 0};
    for (int axis = 0; axis < job.dims; ++axis) {
      plan.add(grid.shape[1 + axis]).stride = {grid.stride[1 + axis], values.stride[2 + axis], 0,
                                               0};
      job.size[axis] = image.shape[image.ndim - 1 - axis],
      job.stride[axis] = image.stride[image.ndim - 1 - axis] / image.item_size;
    }
    job.places = plan.loop();
    job.data[kGrid] = grid.data, job.step[kGrid] = grid.stride[grid.ndim - 1];
    job.data[kValues] = values.data, job.step[kValues] = values.stride[1];
    job.data[kImage] = image.data, job.step[kImage] = image.stride[1];
    if ((job.data[kByImage] = by_image.data)) job.step[kByImage] = by_image.stride[1];
    target.run(job, values.count);
  }

 private:
  static bool fits(const View& image) {
    int64_t reach = 0;
    for (int dim = 2; dim < image.ndim; ++dim)
      reach += image.stride[dim] < 0 || image.shape[dim] > INT32_MAX
                   ? INT32_MAX
                   : image.stride[dim] * image.shape[dim];
    return reach < INT32_MAX;
  }
};

Result sample_forward(Call& call) {
  SampleCall sample(call);
  Target target(sample.image.device, &call);
  Result result;
  if (call.with_mask)
    result.mask = new_empty(call.input(0), sample.result, dtype_object(DType::kBool));
  sample.job.mask = target.output(result.mask).as<bool>();
  result.value = new_empty(call.input(0), sample.result);
  sample.run(target, target.output(result.value), View());
  call.settle(target.take());
  return result;
}

void sample_backward(Call& call, py::handle gradient, Gradients& found) {
  SampleCall sample(call);
  Target target(sample.image.device, &call);
  View incoming = target.input(gradient);
  decline_unless(incoming.has_dtype_of(sample.image) && incoming.has_shape_of(sample.result));
  // torch has no kernel for that mode either, and its reference says so.
  decline_unless(!target.on_gpu() || !ask(torch.is_deterministic));
  py::object incoming_tensor = share(gradient);
  line_up_places(incoming_tensor, incoming, 2, sample.job.dims);
  View by_image;
  if (call.wants(0)) {
    const py::handle dtype = dtype_object(std::min(sample.job.dtype, DType::kFloat32));
    by_image = target.output(found[0] = empty_like(sample.image_tensor, dtype));
    const auto is_alike = [&](int64_t own, int64_t image) {
      return own * sample.image.item_size == image * by_image.item_size;
    };
    if (!std::equal(by_image.stride + 2, by_image.stride + by_image.ndim, sample.image.stride + 2,
                    is_alike)) {
      sample.make_image_contiguous();
      by_image = target.output(found[0] = empty_like(sample.image_tensor, dtype));
    }
    target.clear(found[0], by_image);
  }
  if (call.wants(1))
    sample.job.by_grid = target.output(found[1] = new_empty(gradient, sample.grid)).data;
  sample.run(target, incoming, by_image);
  if (call.wants(0)) found[0] = sum_to(call, target, found[0], sample.image, call.input(0));
  call.settle(target.take());
}

}  // namespace

const Family kSample = {"sample", 3, sample_forward, sample_backward, {}};

}  // namespace numguard::bindings
