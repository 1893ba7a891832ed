// A thread takes one place of the grid through every channel, so neighbours store side by side.
#include "cuda/atomics.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

struct GlobalMemory {
  static constexpr bool kOnHost = false;
  template <class T>
  NG_DEVICE static T read(const char* address) {
    return load<T>(address);
  }
  template <class T>
  NG_DEVICE static void write(char* address, T value) {
    store(address, value);
  }
  template <class T>
  NG_DEVICE static void add(char* address, T value) {
    add_number(address, value);
  }
  template <class T, class Function>
  NG_DEVICE static void update(char* address, Function&& function) {
    atomic_update<T>(address, function);
  }
};

template <class T, int kDims, int kTaps, bool kBackward>
__global__ void __launch_bounds__(kThreads, kTaps == 4 ? 1 : 2)
    sample_grid(const __grid_constant__ SampleJob job, Counter* counts) {
  Tally tally;
  const int64_t place = block_index() * kThreads + thread_index();
  if (place < job.places.count) {
    const Sample<T, kDims, kTaps, GlobalMemory> sample(job, place);
    if constexpr (kBackward) {
      sample.backward(place, tally);
    } else {
      sample.forward(tally);
    }
  }
  tally.flush(counts);
}

}  // namespace

void run(const SampleJob& job, const Launch& launch) {
  with_footprint(job, [&](auto stored, auto footprint) {
    using T = decltype(stored);
    using F = decltype(footprint);
    start("sample",
          job.backward ? sample_grid<T, F::kDims, F::kTaps, true>
                       : sample_grid<T, F::kDims, F::kTaps, false>,
          ceil_div(job.places.count, kThreads), kThreads, launch, job, launch.counts);
  });
}

}  // namespace numguard::cuda
