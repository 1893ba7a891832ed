// Where a call runs, on some CPU threads or on one GPU's current stream, and where its counts go.
#pragma once

#include <optional>

#include "bindings/call.h"
#include "bindings/plan.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"

namespace numguard::bindings {

#ifdef NG_WITH_CUDA
constexpr bool kWithCuda = true;
#else
constexpr bool kWithCuda = false;
#endif

// What a GPU is to keep of a deferred fault: these operands' values at its position.
class Probes {
 public:
  explicit Probes(const Shape& shape);
  void add(const View& view);
  void add(int64_t number);
  void add(double number);
  cuda::DeferJob job();

 private:
  Plan<cuda::kProbes> plan_;
  cuda::DeferJob job_ = {};
};

// Has torch select a GPU for as long as this lives. Declines one that has no kernels.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  ~OnDevice();

  bool on_gpu() const { return kWithCuda && device_ != kHost; }
  int device() const { return device_; }
  cuda::State* state() const { return state_; }
  const cuda::Launch& launch() const { return launch_; }

 protected:
  cuda::Launch launch_ = {};

 private:
  int device_;
  py::object before_;
  cuda::State* state_ = nullptr;
};

class Target : public OnDevice {
 public:
  // Without a call, nothing is counted.
  explicit Target(int device, const Call* call = nullptr);
  ~Target();

  // For tests, which ask whether an op has reached the kernels.
  static void log(const Call& call);

  // These decline a tensor that lives elsewhere.
  void claim(const View& view) const { decline_unless(view.device == device()); }
  View input(py::handle tensor) const;
  // For a new result, of which every element is about to be written. Null gives a view of nothing.
  View output(py::handle tensor) const;
  void clear(py::handle tensor, const View& dense) const;
  py::object zeros(py::handle like, const Shape& shape, py::handle dtype = {}) const;
  // Memory that lasts as long as the target does.
  char* scratch(py::handle like, int64_t bytes);

  template <class Job, class... GpuArguments>
  void run(const Job& job, int64_t elements, GpuArguments... arguments) {
    if (!on_gpu()) {
      counts_.join(on_cpu(elements, [&](int threads) { return cpu::run(job, threads); }));
    } else if constexpr (kWithCuda) {
      is_dirty_ = true;
      cuda::run(job, arguments..., launch_);
    }
  }

  // For a kernel that may need scratch on a GPU.
  template <class Job>
  void run_with_scratch(const Job& job, int64_t elements, py::handle like) {
    char* memory = nullptr;
    if constexpr (kWithCuda) {
      if (on_gpu()) memory = scratch(like, cuda::scratch_bytes(job));
    }
    run(job, elements, memory);
  }

  // Calls `work(threads)`. Short work keeps the GIL, since getting it back can take far longer.
  template <class Work>
  static auto on_cpu(int64_t elements, Work&& work) {
    const int threads = prepare_cpu(elements);
    std::optional<py::gil_scoped_release> released;
    if (elements > 16384) released.emplace();
    return work(threads);
  }

  // The counts since the last time. On a GPU they are zero unless the call waits, which it does
  // here.
  Counts take();
  bool defers() const { return on_gpu() && call_ && !call_->quiet && call_->mode == Mode::kDefer; }
  void defer(cuda::DeferJob job, bool counts_as_repair = true);
  // For a target with no call, whose counts are wanted all the same.
  void wait_for_counts();
  // Whether a kernel may have counted since the last `take`.
  void mark_dirty(bool is_dirty = true) { is_dirty_ = is_dirty; }

  // Runs `pass(in_memory_order)`, which returns whether that order differed from the row-major one.
  // If it did and there is a fault to explain, a second pass finds the first in row-major order.
  template <class Pass>
  void run_and_settle(Pass&& pass) {
    const bool reordered = pass(!defers());
    Counts counts = take();
    if (reordered && counts.total() && call_->explains()) pass(false), counts = take();
    call_->settle(counts);
  }

 private:
  static int prepare_cpu(int64_t elements);
  int slot() const;

  const Call* call_;
  Counts counts_;
  int sink_ = -1;
  bool is_dirty_ = false;
  py::object scratch_;
};

// The gradient of `like`, which took part with `shape` and was then broadcast to `full`.
py::object sum_to(const Call& call, Target& target, const py::object& full, const Shape& shape,
                  py::handle like);

// Repeats a number over 16 bytes, as a value of the tensor's dtype.
void read_fill(const Call& call, py::handle fill, py::handle tensor, const View& view,
               char (&pattern)[16]);

}  // namespace numguard::bindings
