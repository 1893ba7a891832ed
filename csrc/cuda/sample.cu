// A thread takes one place of the grid through a slice of the channels, so neighbours store side by
// side. A slice is all of them, unless the places are too few to fill the GPU.
#include "core/interpolation.h"
#include "cuda/atomics.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

constexpr int64_t kEnoughThreads = 512 * kThreads;
constexpr int kLeastSlice = 8;  // channels, to pay for finding the place
constexpr int kWarpBits = 5, kThreadBits = 8;
static_assert(1 << kWarpBits == kWarp && 1 << kThreadBits == kThreads);

// An Extent for numbers below 2^31, which divides in three instructions.
struct SmallExtent {
  unsigned size, magic, shift;

  static SmallExtent of(const Extent& extent) {
    return {unsigned(extent.size), unsigned((extent.magic - 1) >> 32) + 1, unsigned(extent.shift)};
  }
  NG_DEVICE unsigned quotient(unsigned n) const {
    return (static_cast<unsigned>(uint64_t{n} * magic >> 32) + n) >> shift;
  }
};

// A block takes a tile of the places, since rows of a smooth grid share pixels. From the lowest up,
// the bits of a thread's index are its column, its slice and its row.
struct Tiling {
  int column_bits, row_shift, columns, slices, slice_channels;
  unsigned width, band_places;  // a band is a row of tiles
  SmallExtent tiles_across, innermost;
  bool is_simple;  // the places have two dimensions at most, with sizes and strides of 31 bits

  explicit Tiling(const SampleJob& job) {
    int slice_bits = 0;
    while (slice_bits + 1 < kThreadBits && job.channels >> (slice_bits + 1) >= kLeastSlice &&
           job.places.count << slice_bits < kEnoughThreads)
      ++slice_bits;
    slices = 1 << slice_bits, slice_channels = ceil_div(job.channels, slices);
    column_bits = smaller(kWarpBits, kThreadBits - slice_bits), columns = 1 << column_bits;
    row_shift = column_bits + slice_bits;
    // The last band may be partly idle, which is most of the work for a list of points in one row.
    const int rows = kThreads >> row_shift;
    const int64_t height = job.places.count / job.grid_width;
    const bool has_tiles = job.grid_width % columns == 0 && job.grid_width < 1 << 24 &&
                           (height % rows == 0 || height >= 8 * rows);
    width = has_tiles ? job.grid_width : columns, band_places = width * rows;
    tiles_across = SmallExtent::of(Extent::of(width / columns));
    innermost = SmallExtent::of(job.places.extent[0]);
    uint64_t bits = job.places.count;
    for (int k = 0; k < kSampleOperands; ++k)
      bits |= job.places.stride[0][k] | job.places.stride[1][k];
    is_simple = job.places.ndim <= 2 && bits <= INT32_MAX;
  }
};

// What one thread has to do.
template <class T, class F>
struct Work {
  using C = Widened<T>;
  int64_t place;
  bool exists;  // a thread past the end of the grid gets a place that touches no pixel
  int slice;
  unsigned first, end;  // of its channels
  char* at[kSampleOperands];
  Sample<C, F> sample;

  NG_DEVICE Work(const SampleJob& job, const SampleOptions<C>& options, const Tiling& tiling) {
    const unsigned thread = thread_index(), block = block_index();
    const unsigned band = tiling.tiles_across.quotient(block), row = thread >> tiling.row_shift;
    const unsigned across = block - band * tiling.tiles_across.size;
    const unsigned column = across * tiling.columns + (thread & (tiling.columns - 1));
    place = uint64_t{band} * tiling.band_places + (row * tiling.width + column);
    exists = place < job.places.count;
    slice = thread >> tiling.column_bits & (tiling.slices - 1);
    first = slice * tiling.slice_channels;
    end = smaller<unsigned>(first + tiling.slice_channels, job.channels);
    locate(job, tiling, exists ? place : 0);
    C coordinates[F::kDims];
    NG_UNROLL
    for (int axis = 0; axis < F::kDims; ++axis)
      coordinates[axis] = axis < dims(job) ? widen(load<T>(at[kGrid] + axis * job.step[kGrid])) : 0;
    if (!exists) coordinates[0] = kInfinity;
    sample.template place<true>(options, coordinates);
  }

  NG_DEVICE static int dims(const SampleJob& job) {
    return F::kTaps == 1 && job.dims == 2 ? 2 : F::kDims;
  }

  NG_DEVICE void locate(const SampleJob& job, const Tiling& tiling, int64_t n) {
    const Loop<kSampleOperands>& places = job.places;
    NG_UNROLL
    for (int k = 0; k < kSampleOperands; ++k) at[k] = job.data[k];
    if (NG_LIKELY(tiling.is_simple)) {
      const unsigned outer = tiling.innermost.quotient(n),
                     inner = n - outer * tiling.innermost.size;
      NG_UNROLL
      for (int k = 0; k < kSampleOperands; ++k) {
        at[k] += uint64_t{inner} * static_cast<unsigned>(places.stride[0][k]);
        at[k] += uint64_t{outer} * static_cast<unsigned>(places.stride[1][k]);
      }
      return;
    }
    NG_NO_UNROLL
    for (int dim = 0; n > 0; ++dim) {
      const int64_t outer = places.extent[dim].quotient(n),
                    inner = n - outer * places.extent[dim].size;
      NG_UNROLL
      for (int k = 0; k < kSampleOperands; ++k) at[k] += inner * places.stride[dim][k];
      n = outer;
    }
  }

  // A batch that is not full reads its last channel again, which costs less than a branch.
  NG_DEVICE char* address(const SampleJob& job, int k, unsigned channel) const {
    return opaque(at[k] + smaller(channel, end - 1) * job.step[k]);
  }

  // With `kClears`, pixels outside the image are 0. Without, they hold any number, or a NaN.
  template <bool kClears = true>
  NG_DEVICE void read(const SampleJob& job, unsigned channel, C (&pixels)[F::kPixels]) const {
    const char* const image = address(job, kImage, channel);
    NG_UNROLL
    for (int k = 0; k < F::kPixels; ++k)
      pixels[k] = keep_if(!kClears || sample.inside[k],
                          widen(load<T>(image + sample.pixel[k] * sizeof(T))));
  }
};

// So many channels are read before any is stored, to keep their loads in flight together.
template <class F>
constexpr int kBatch = F::kPixels <= 4 ? 3 : 1;

template <class T, class F>
NG_DEVICE void forward(const SampleJob& job, const Work<T, F>& work, Tally& tally) {
  using C = Widened<T>;
  // A weight of 0 does for a pixel outside the image, unless what is read for it is not finite. A
  // batch hopes for that, and reads again to repair.
  constexpr bool kClears = F::kPixels != 4;
  NG_NO_UNROLL
  for (unsigned first = work.first; first < work.end; first += kBatch<F>) {
    C pixels[kBatch<F>][F::kPixels];
    NG_UNROLL
    for (int i = 0; i < kBatch<F>; ++i) work.template read<kClears>(job, first + i, pixels[i]);
    bool is_healthy = true;
    NG_UNROLL
    for (int i = 0; i < kBatch<F>; ++i) {
      const Outcome<C> outcome = work.sample.interpolate(pixels[i]);
      is_healthy &= outcome.genuine;
      if (i == 0 || first + i < work.end)
        store(work.address(job, kValues, first + i), narrow<T>(outcome.value));
    }
    if (NG_LIKELY(is_healthy && !job.mask)) continue;
    NG_NO_UNROLL
    for (unsigned channel = first; channel < smaller(first + kBatch<F>, work.end); ++channel) {
      Outcome<C> outcome = {0, true};
      char* const to = work.address(job, kValues, channel);
      tally.position = static_cast<uint64_t>(to - job.data[kValues]) / sizeof(T);
      if (!is_healthy) {
        if (kBatch<F> > 1) work.read(job, channel, pixels[0]);
        outcome = work.sample.interpolate(pixels[0]);
        store(to, narrow<T>(work.sample.repair(outcome, pixels[0], tally)));
      }
      if (job.mask) store(reinterpret_cast<char*>(job.mask + tally.position), outcome.genuine);
    }
  }
}

// One copy serves every pixel and kernel. Returns whether the sum saturated.
template <class C>
NG_SHARED_CODE bool add_saturating(char* sum, C term) {
  bool overflows = false;
  atomic_update<C>(opaque(sum), [&](C held) { return saturating_sum(held, term, overflows); });
  return overflows;
}

// Adds to the image's gradient. An atomic instruction costs by the sectors that it touches, and a
// left and a right pixel mostly share one. So two threads add both pixels of the one's place at
// once, and then those of the other's.
template <class C, class F>
struct Spreader {
  const int partner;  // the bit in which its index differs, or 0 for a thread that works alone
  const bool is_upper = thread_index() & partner;
  int pixel[F::kPixels];  // negative outside the image. Even ones are of the lower thread's place
  C weight[F::kPixels];
  int signs = 0;  // negative if any pixel is

  NG_DEVICE Spreader(const Sample<C, F>& sample, const char* sums, int distance)
      : partner(shares_image(sums, distance) ? distance : 0) {
    NG_UNROLL
    for (int k = 0; k < F::kPixels; ++k)
      pixel[k] = sample.inside[k] ? sample.pixel[k] : -1, weight[k] = sample.weight[k];
    NG_UNROLL
    for (int k = 0; k + 1 < F::kPixels; k += 2)
      trade(pixel[k], pixel[k + 1]), trade(weight[k], weight[k + 1]);
    NG_UNROLL
    for (int k = 0; k < F::kPixels; ++k) signs |= pixel[k];
  }

  NG_DEVICE static bool shares_image(const char* sums, int distance) {
    const Counter own = reinterpret_cast<uintptr_t>(sums);
    return exchange_in_warp(own, distance) == own;
  }

  // The lower thread's second for the upper thread's first.
  template <class Number>
  NG_DEVICE void trade(Number& first, Number& second) const {
    const Number taken = exchange_in_warp(is_upper ? first : second, partner);
    first = is_upper ? taken : first, second = is_upper ? second : taken;
  }

  // Gives both threads the gradients of both places.
  NG_DEVICE void share(C own, C (&g)[2]) const {
    const int to_lower = thread_index() & partner;
    g[0] = F::kTaps == 1 ? own : exchange_in_warp(own, to_lower);
    if (F::kTaps > 1) g[1] = exchange_in_warp(own, to_lower ^ partner);
  }

  NG_DEVICE void add(char* sums, const C (&g)[2]) const {
    const auto add_pixel = [&](int k) {
      add_number(sums + pixel[k] * sizeof(C), g[k % 2] * weight[k]);
    };
    // Each test of a pixel is a branch.
    if (F::kPixels == 4 && NG_LIKELY(signs >= 0)) {
      NG_UNROLL
      for (int k = 0; k < F::kPixels; ++k) add_pixel(k);
      return;
    }
    NG_UNROLL
    for (int k = 0; k < F::kPixels; ++k) {
      if (pixel[k] >= 0) add_pixel(k);
    }
  }
};

// For a gradient that the Spreader was not given.
template <class T, class F>
NG_DEVICE void spread_huge(const SampleJob& job, const Work<T, F>& work, unsigned channel,
                           Tally& tally) {
  using C = Widened<T>;
  const C g = widen(load<T>(work.address(job, kValues, channel)));
  char* const sums = work.address(job, kByImage, channel);
  NG_UNROLL
  for (int k = 0; k < F::kPixels; ++k) {
    if (work.sample.inside[k])
      tally.add(kSaturatedGradient,
                add_saturating(sums + work.sample.pixel[k] * sizeof(C), g * work.sample.weight[k]));
  }
}

// Leaves the totals with slice 0, added in a fixed order.
template <class C, int kCount>
NG_DEVICE void add_up_slices(const Tiling& tiling, int slice, C (&sums)[kCount]) {
  __shared__ C parts[kCount][kThreads];
  NG_NO_UNROLL
  for (int half = tiling.slices / 2; half > 0; half /= 2) {
    NG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (slice >= half && slice < 2 * half) parts[i][thread_index()] = sums[i];
    }
    barrier();  // the upper half has written. The next round writes to the lower
    NG_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (slice < half) sums[i] += parts[i][thread_index() + (half << tiling.column_bits)];
    }
  }
}

// Threads trade numbers, so each takes every turn of the loop, with or without a channel.
template <class T, class F>
NG_DEVICE void backward(const SampleJob& job, const Range<Widened<T>>& range, const Tiling& tiling,
                        const Work<T, F>& work, Tally& tally) {
  using C = Widened<T>;
  constexpr int kDims = F::kDims;
  const Spreader<C, F> spreader(work.sample, work.at[kByImage], tiling.columns / 2);
  GridGradient<C, F> by_grid;
  by_grid.clear();
  NG_NO_UNROLL
  for (int done = 0; done < tiling.slice_channels; done += kBatch<F>) {
    const unsigned first = work.first + done;
    C pixels[kBatch<F>][F::kPixels], g[kBatch<F>][2];
    unsigned huge = 0;  // a bit for each channel
    NG_UNROLL
    for (int i = 0; i < kBatch<F>; ++i) {
      g[i][0] = widen(load<T>(work.address(job, kValues, first + i)));
      work.read(job, first + i, pixels[i]);
    }
    NG_UNROLL
    for (int i = 0; i < kBatch<F>; ++i) {
      const bool passes = work.sample.interpolate(pixels[i]).genuine & (first + i < work.end);
      const bool is_huge = may_overflow_a_sum(g[i][0]);
      if (passes) by_grid.add(g[i][0], pixels[i]);
      huge |= (passes & is_huge) << i;
      spreader.share(keep_if(passes & !is_huge, g[i][0]), g[i]);
    }
    if (!job.data[kByImage]) continue;
    NG_UNROLL
    for (int i = 0; i < kBatch<F>; ++i) {
      if (first + i < work.end) spreader.add(work.address(job, kByImage, first + i), g[i]);
    }
    NG_NO_UNROLL
    for (; huge; huge &= huge - 1) spread_huge(job, work, first + lowest_bit(huge), tally);
  }
  if (!job.by_grid) return;
  C sums[kDims + 1];
  NG_UNROLL
  for (int axis = 0; axis < kDims; ++axis) sums[axis] = by_grid.along(axis, work.sample);
  sums[kDims] = by_grid.probe;
  if (F::kTaps > 1) add_up_slices(tiling, work.slice, sums);
  if (work.slice > 0 || !work.exists) return;
  NG_UNROLL
  for (int axis = 0; axis < kDims; ++axis) {
    if (axis == work.dims(job)) break;
    store(job.by_grid + (work.place * work.dims(job) + axis) * sizeof(T),
          narrow<T>(saturate(sums[axis], sums[kDims] == 0, range, tally)));
  }
}

template <class T, class F, bool kBackward>
__global__ void __launch_bounds__(kThreads, F::kTaps == 4 ? 1 : 2)
    sample_grid(const __grid_constant__ SampleJob job, const SampleOptions<Widened<T>> options,
                const Tiling tiling, Counter* counts) {
  Tally tally;
  const Work<T, F> work(job, options, tiling);
  if constexpr (kBackward) {
    backward(job, options.range, tiling, work, tally);
  } else if (work.exists) {
    forward(job, work, tally);
  }
  tally.flush(counts);
}

}  // namespace

void run(const SampleJob& job, const Launch& launch) {
  const Tiling tiling(job);
  const int64_t bands = ceil_div(job.places.count, tiling.band_places);
  with_float_type(job.dtype, [&](auto stored) {
    with_footprint(job, [&](auto footprint) {
      using T = decltype(stored);
      // To keep the binary small, the nearest pixel of an image is that of a flat volume.
      using F =
          std::conditional_t<decltype(footprint)::kTaps == 1, Footprint<3, 1>, decltype(footprint)>;
      start("sample", job.backward ? sample_grid<T, F, true> : sample_grid<T, F, false>,
            bands * tiling.tiles_across.size, kThreads, launch, job, SampleOptions<Widened<T>>(job),
            tiling, launch.counts);
    });
  });
}

}  // namespace numguard::cuda
