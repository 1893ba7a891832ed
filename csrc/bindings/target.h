// Where a call runs: on some CPU threads, or on one GPU's current stream.
#pragma once

#include <optional>

#include "bindings/view.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace numguard::bindings {

#ifdef NG_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

class Target {
 public:
  // `where` is a number of threads, or `(device, sink)`. The sink takes the counts: a ledger slot,
  // an int64 tensor, or None.
  explicit Target(py::handle where);

  bool on_gpu() const { return kWithCuda && device_ != kHost; }
  int threads() const { return threads_; }
  const cuda::Launch& launch() const { return launch_; }

  // These refuse a tensor that lives elsewhere.
  void claim(const View& view) const;
  View input(py::handle tensor) const;
  // None gives a view with no data.
  View optional(py::handle tensor) const;
  // For a new result, of which every element is about to be written.
  View output(py::handle tensor) const;

  // Returns the CPU's counts as a tuple, or None if they are zero or on a GPU.
  template <class Job, class... GpuArguments>
  py::object run(const Job& job, int64_t elements, GpuArguments... arguments) const {
    Counts counts;
    if (!on_gpu()) {
      counts = without_gil(elements, [&] { return cpu::run(job, threads_); });
    } else if constexpr (kWithCuda) {
      cuda::run(job, arguments..., launch_);
    }
    return to_python(counts);
  }

  // Short work keeps the GIL, since getting it back can take far longer than the work.
  template <class Work>
  static auto without_gil(int64_t elements, Work&& work) {
    std::optional<py::gil_scoped_release> released;
    if (elements > 16384) released.emplace();
    return work();
  }

 private:
  static py::object to_python(const Counts& counts);

  int device_ = kHost, threads_ = 1;
  cuda::Launch launch_ = {};
};

void define_devices(py::module_& module);
void define_elementwise(py::module_& module);
void define_scan(py::module_& module);
void define_norm(py::module_& module);
void define_project(py::module_& module);
void define_index(py::module_& module);
void define_coordinates(py::module_& module);

// Repeats a one-element CPU tensor over 16 bytes. None gives zeros.
void read_fill(py::handle fill, int item_size, char (&pattern)[16]);

}  // namespace numguard::bindings
