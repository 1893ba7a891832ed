// A lane is a place of the grid. A tile of places is found once, and then taken through one channel
// after another, so that each channel is read and written in long pieces.
#include "core/interpolation.h"
#include "cpu/isa/loops.h"
#include "cpu/isa/pixels.h"

namespace numguard::cpu::NG_ISA {

template <class C>
using Offsets = Vector<int32_t, Pack<C>::kLanes>;

template <class C>
NG_INLINE Offsets<C> truncated(Pack<C> x) {
  return __builtin_convertvector(x.raw, Offsets<C>);
}

template <class C>
NG_INLINE Pack<C> round_to_even(Pack<C> x) {
  const Pack<C> whole(sizeof(C) == 4 ? 0x1p23 : 0x1p52), shift = with_sign(whole, x);
  return select(magnitude(x) < whole, x + shift - shift, x);
}

namespace {

constexpr int kTilePixels = 1024;  // so that their offsets and weights stay in L1

// Whether a gradient can be added unchecked, even with a weight of 0 for a pixel outside the image.
template <class V>
NG_INLINE Mask<V> is_tame(V g) {
  return magnitude(g) < V(kHugeGradient);
}

// Adds any `g` times each weight, in the lanes that are `live` and `inside`.
template <class C>
__attribute__((noinline)) void add_carefully(C* sums, Pack<C> g, const uint32_t* offsets,
                                             const Pack<C>* weights, int count, unsigned live,
                                             const PackMask<C>* inside, Counts& counts) {
  constexpr int kLanes = Pack<C>::kLanes;
  const bool is_plain = !any(may_overflow_a_sum(g));
  for (int k = 0; k < count; ++k, offsets += kLanes) {
    const Pack<C> terms = g * weights[k];
    for (unsigned lanes = inside[k].bits() & live; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const C term = terms.raw[lane];
      C& sum = sums[offsets[lane]];
      bool overflows = false;
      sum = NG_LIKELY(is_plain) ? sum + term : saturating_sum(sum, term, overflows);
      if (overflows) counts.add(kSaturatedGradient, 1);
    }
  }
}

template <int kDims, class C>
__attribute__((noinline)) void read_grid(const SampleJob& job, const char* from, int lanes,
                                         Pack<C>* coordinates) {
  const int64_t stride = job.places.stride[0][kGrid], step = job.step[kGrid];
  if (lanes == Pack<C>::kLanes && step == float_size(job.dtype) && stride == kDims * step)
    return load_rows<kDims>(from, job.dtype, coordinates);
  for (int axis = 0; axis < kDims; ++axis)
    coordinates[axis] = load_lanes<C>(from + axis * step, job.dtype, stride, lanes);
}

template <int kDims, class C>
__attribute__((noinline)) void write_by_grid(const SampleJob& job, int64_t place, int lanes,
                                             Pack<C>* gradients, Pack<C> probe, Tally& tally) {
  const int size = float_size(job.dtype);
  char* const to = job.by_grid + place * kDims * size;
  tally.use_lanes(lanes);
  for (int axis = 0; axis < kDims; ++axis)
    gradients[axis] = saturate(gradients[axis], probe == Pack<C>(0), range_of<C>(job.dtype), tally);
  if (lanes == Pack<C>::kLanes) return store_rows<kDims>(gradients, to, job.dtype);
  for (int axis = 0; axis < kDims; ++axis)
    scatter_lanes(gradients[axis], to + axis * size, job.dtype, kDims * size, lanes);
}

template <class C>
NG_INLINE void write_mask(PackMask<C> genuine, bool* to, int lanes) {
  constexpr int kLanes = Pack<C>::kLanes;
  if (NG_LIKELY(lanes == kLanes && all(genuine))) return void(memset(to, 1, kLanes));
  store_mask(genuine, reinterpret_cast<char*>(to), 1, lanes);
}

// One pack of places.
template <class C, class F>
struct Places : Sample<Pack<C>, F> {
  using V = Pack<C>;
  using Reader = void (*)(const char*, const uint32_t*, int, V*);
  static constexpr int kLanes = V::kLanes, kPixels = F::kPixels;
  static constexpr bool kReadsPairs = F::kTaps > 1 && sizeof(C) == 4;
  Reader reader;
  int lanes;
  bool is_inside, is_outside;  // every pixel of every lane
  bool is_paired, adds_pairs;
  bool is_common;  // so that `read_common` serves

  NG_INLINE void find(const SampleOptions<C>& options, DType dtype, V (&coordinates)[F::kDims]) {
    constexpr bool kFused = F::kDims == 2;  // as torch's loops are
    this->template place<kFused>(options, coordinates);
    Mask<V> everywhere = this->inside[0];
    NG_UNROLL
    for (int k = 1; k < kPixels; ++k) everywhere = everywhere && this->inside[k];
    is_inside = all(everywhere);
    is_paired = kReadsPairs && options.rulers[0].stride == 1 && lies_in_pairs();
    is_common =
        is_inside && lanes == kLanes && is_paired == kReadsPairs && float_size(dtype) == sizeof(C);
    reader = with_storage<C>(dtype, [&](auto stored) NG_LAMBDA -> Reader {
      using T = decltype(stored);
      if constexpr (kReadsPairs) return is_paired ? read_pairs<T> : read_singles<T>;
      return read_singles<T>;
    });
  }

  // Only for the image's gradient, so that forward does not pay for it.
  NG_INLINE void plan_spreading(int stride) {
    Mask<V> anywhere = this->inside[0];
    for (int k = 1; k < kPixels; ++k) anywhere = anywhere || this->inside[k];
    is_outside = !any(anywhere);
    // In a much enlarged image, pairs would overlap those just stored, and that stalls.
    const int span = this->pixel[0][kLanes - 1] - this->pixel[0][0];
    adds_pairs = __builtin_abs(span) >= kLanes / 4 &&
                 (kReadsPairs ? is_paired : F::kTaps > 1 && stride == 1 && lies_in_pairs());
  }

  // A pair that lies outside reads the first two pixels of a row. A row of one has a stride of 0.
  NG_INLINE bool lies_in_pairs() const {
    const Axis<V, F::kTaps>& x = this->axes[0];
    Mask<V> fine = !Mask<V>{};
    NG_UNROLL
    for (int i = 0; i + 1 < F::kTaps; i += 2)
      fine = fine && ((x.inside[i] && x.pixel[i + 1] - x.pixel[i] == V(1)) ||
                      !(x.inside[i] || x.inside[i + 1]));
    return all(fine);
  }

  NG_INLINE const uint32_t* offsets() const {
    return reinterpret_cast<const uint32_t*>(this->pixel);
  }

  // A call costs as much as reading a few pixels, so the common case has none.
  NG_INLINE void read_common(const char* image, V (&pixels)[kPixels]) const {
    if constexpr (kReadsPairs) {
      read_pairs<C>(image, offsets(), kPixels, pixels);
    } else {
      read_singles<C>(image, offsets(), kPixels, pixels);
    }
  }

  // Takes one channel, or as many adjacent ones as there are lanes.
  NG_INLINE void read(const char* image, DType dtype, int channels, V (*pixels)[kPixels]) const {
    if (NG_LIKELY(channels == 1)) {
      reader(image, offsets(), kPixels, pixels[0]);
    } else {
      read_channels(image, dtype, offsets(), kPixels, pixels[0]);
    }
    for (int i = 0; !NG_LIKELY(is_inside) && i < channels; ++i) {
      for (int k = 0; k < kPixels; ++k) pixels[i][k] = keep_if(this->inside[k], pixels[i][k]);
    }
  }

  NG_INLINE void spread(C* sums, int channels, const V* g, bool is_plain, Counts& counts) const {
    const unsigned live = (1u << lanes) - 1;
    if (is_plain && channels > 1)
      return add_channels(sums, g, offsets(), this->weight, kPixels, live, this->inside);
    for (int i = 0; i < channels; ++i)
      add_carefully(sums + i, g[i], offsets(), this->weight, kPixels, live, this->inside, counts);
  }
};

template <class C, class F>
struct Tile {
  using V = Pack<C>;
  static constexpr int kLanes = V::kLanes, kPixels = F::kPixels;
  static constexpr int kPacks = kTilePixels / (kPixels < 4 ? 4 : kPixels) / kLanes;
  const SampleJob& job;
  const Span channels;
  // Copies that the stores cannot alias.
  const DType dtype = job.dtype;
  const int64_t size = float_size(dtype);
  const bool has_adjacent_channels =
      job.step[kImage] == size && (!job.data[kByImage] || job.step[kByImage] == sizeof(C));
  char* start[kSampleOperands] = {};
  bool has_finite_image = false;

  // Backward needs a nearest pixel only to see that it is finite. Unless the places are few, that
  // takes less time for the whole image at once.
  NG_INLINE void scan_image(int64_t places) {
    int64_t reach = 1;
    for (int axis = 0; axis < F::kDims; ++axis) reach += (job.size[axis] - 1) * job.stride[axis];
    has_finite_image =
        size == sizeof(C) && !has_adjacent_channels && reach >= kLanes && reach <= 4 * places;
    for (int64_t channel = channels.begin; has_finite_image && channel < channels.end; ++channel)
      has_finite_image = are_finite<C>(start[kImage] + channel * job.step[kImage], reach);
  }

  NG_INLINE int find(const SampleOptions<C>& options, int64_t count, Places<C, F>* places) const {
    const int64_t stride = job.places.stride[0][kGrid];
    const bool is_dense = size == sizeof(C) && job.step[kGrid] == size && stride == F::kDims * size;
    int packs = 0;
    for (; count > 0; ++packs, count -= kLanes) {
      const char* const from = start[kGrid] + packs * kLanes * stride;
      const int lanes = places[packs].lanes = smaller<int64_t>(kLanes, count);
      V coordinates[F::kDims];
      if (NG_LIKELY(is_dense && lanes == kLanes)) {
        load_rows<F::kDims>(from, DType::kFloat32, coordinates);
      } else {
        V staged[F::kDims];  // so that the others stay in registers
        read_grid<F::kDims>(job, from, lanes, staged);
        for (int axis = 0; axis < F::kDims; ++axis) coordinates[axis] = staged[axis];
      }
      places[packs].find(options, dtype, coordinates);
    }
    return packs;
  }

  NG_INLINE int taken_together(int64_t channel) const {
    return has_adjacent_channels && channel + kLanes <= channels.end ? kLanes : 1;
  }

  NG_INLINE void forward(const Places<C, F>* places, int packs, Tally& tally) const {
    bool* const mask = job.mask;
    const int64_t step = job.step[kValues];
    for (int64_t channel = channels.begin, count; channel < channels.end; channel += count) {
      const char* const image = start[kImage] + channel * job.step[kImage];
      char* first = start[kValues] + channel * step;
      count = taken_together(channel);
      const bool hopes = count == 1 && !mask;
      for (const auto* own = places; own < places + packs; ++own, first += kLanes * size) {
        if (kPixels <= 4 && NG_LIKELY(hopes && own->is_common)) {
          V pixels[kPixels];
          own->read_common(image, pixels);
          const Outcome<V> outcome = own->interpolate(pixels);
          store_pack<C>(first, outcome.value);
          if (NG_LIKELY(all(outcome.genuine))) continue;
        }
        V pixels[kLanes][kPixels];
        own->read(image, dtype, count, pixels);
        for (int i = 0; i < count; ++i) {
          char* const to = first + i * step;
          Outcome<V> outcome = own->interpolate(pixels[i]);
          if (!NG_LIKELY(all(outcome.genuine) && !mask)) {
            tally.use_lanes(own->lanes);
            tally.position = (to - job.data[kValues]) >> __builtin_ctz(size);
            if (!all(outcome.genuine)) outcome.value = own->repair(outcome, pixels[i], tally);
            if (mask) write_mask(outcome.genuine, mask + tally.position, own->lanes);
          }
          store_lanes(outcome.value, to, dtype, size, own->lanes);
        }
      }
    }
  }

  NG_INLINE void backward(Places<C, F>* places, int packs, int64_t first_place,
                          Tally& tally) const {
    const int64_t stride = job.places.stride[0][kValues], step = job.step[kValues];
    const bool wants_grid = F::kTaps > 1 && job.by_grid, wants_image = job.data[kByImage];
    GridGradient<V, F> by_grid[kPacks];
    for (int pack = 0; wants_grid && pack < packs; ++pack) by_grid[pack].clear();
    for (int pack = 0; wants_image && pack < packs; ++pack)
      places[pack].plan_spreading(job.stride[0]);
    Terms<C, 1> singles[kPacks * kPixels];
    Terms<C, 2> pairs[kPacks * kPixels / 2];
    for (int64_t channel = channels.begin, count; channel < channels.end; channel += count) {
      const char* const image = start[kImage] + channel * job.step[kImage];
      const char* first = start[kValues] + channel * step;
      C* const sums = reinterpret_cast<C*>(start[kByImage] + channel * job.step[kByImage]);
      count = taken_together(channel);
      const bool hopes = count == 1 && stride == size, skips_pixels = hopes && has_finite_image;
      auto* singles_end = singles;
      auto* pairs_end = pairs;
      for (int pack = 0; pack < packs; ++pack, first += kLanes * stride) {
        const Places<C, F>& own = places[pack];
        // The next channel is too far off for the hardware to foresee.
        const int64_t middle = own.offsets()[kPixels * kLanes - kLanes / 2];
        prefetch(first, step), prefetch(sums + middle, job.step[kByImage]);
        if (!skips_pixels) prefetch(image + middle * size, job.step[kImage]);
        const auto note = [&](V g) NG_LAMBDA {
          if (F::kTaps > 1 && own.adds_pairs)
            return note_terms(pairs_end, g, own.offsets(), own.weight, kPixels);
          note_terms(singles_end, g, own.offsets(), own.weight, kPixels);
        };
        if (F::kTaps == 1 && NG_LIKELY(skips_pixels && own.lanes == kLanes)) {
          const V g = load_pack<C>(first);
          if (NG_LIKELY(all(is_tame(g)))) {
            if (!own.is_outside) note(g);
            continue;
          }
        } else if (kPixels <= 4 && NG_LIKELY(hopes && own.is_common)) {
          V pixels[kPixels];
          own.read_common(image, pixels);
          const V g = load_pack<C>(first);
          if (NG_LIKELY(all(own.interpolate(pixels).genuine && is_tame(g)))) {
            if (wants_grid) by_grid[pack].add(g, pixels);
            if (wants_image) note(g);
            continue;
          }
        }
        V pixels[kLanes][kPixels], g[kLanes];
        bool is_plain = true;
        own.read(image, dtype, count, pixels);
        for (int i = 0; i < count; ++i) {
          g[i] = load_place<C>(first + i * step, dtype, stride, own.lanes);
          const Mask<V> genuine = own.interpolate(pixels[i]).genuine;
          if (!NG_LIKELY(all(genuine && is_tame(g[i])))) {
            for (V& pixel : pixels[i]) pixel = keep_if(genuine, pixel);
            g[i] = keep_if(genuine, g[i]), is_plain &= all(is_tame(g[i]));
          }
          if (wants_grid) by_grid[pack].add(g[i], pixels[i]);
        }
        if (!wants_image) continue;
        if (is_plain && count == 1 && own.lanes == kLanes) {
          if (!own.is_outside) note(g[0]);
        } else {
          own.spread(sums, count, g, is_plain, tally.counts);
        }
      }
      if (singles_end != singles) add_terms(sums, singles, singles_end);
      if (pairs_end != pairs) add_terms(sums, pairs, pairs_end);
    }
    for (int pack = 0; wants_grid && pack < packs; ++pack) {
      V gradients[F::kDims];
      NG_UNROLL
      for (int axis = 0; axis < F::kDims; ++axis)
        gradients[axis] = by_grid[pack].along(axis, places[pack]);
      write_by_grid<F::kDims>(job, first_place + pack * kLanes, places[pack].lanes, gradients,
                              by_grid[pack].probe, tally);
    }
  }
};

template <class C, class F>
void run(const SampleJob& job, Span span, Span channels, Counts& counts) {
  const SampleOptions<C> options(job);
  const int64_t places_each = job.places.count / job.images;
  Tile<C, F> tile{job, channels};
  Places<C, F> places[tile.kPacks];
  Tally tally;
  for (int64_t first = span.begin, count; first < span.end; first += count) {
    int64_t offset[kSampleOperands];
    job.places.locate(first, offset);
    for (int k = 0; k < kSampleOperands; ++k) tile.start[k] = job.data[k] + offset[k];
    // A tile keeps to one image.
    count = smaller<int64_t>(smaller(places_each - first % places_each, span.end - first),
                             tile.kPacks * tile.kLanes);
    if (F::kTaps == 1 && job.data[kByImage] && first % places_each == 0)
      tile.scan_image(places_each);
    const int packs = tile.find(options, count, places);
    job.backward ? tile.backward(places, packs, first, tally) : tile.forward(places, packs, tally);
  }
  counts.join(tally.counts);
}

}  // namespace

void sample(const SampleJob& job, Span places, Span channels, Counts& counts) {
  if (job.by_grid && job.interpolation == Interpolation::kNearest) {  // flat between its steps
    const int64_t each = job.dims * float_size(job.dtype);
    memset(job.by_grid + places.begin * each, 0, (places.end - places.begin) * each);
    if (!job.data[kByImage]) return;
  }
  with_footprint(job, [&](auto footprint) NG_LAMBDA {
    using F = decltype(footprint);
    (job.dtype == DType::kFloat64 ? run<double, F> : run<float, F>)(job, places, channels, counts);
  });
}

}  // namespace numguard::cpu::NG_ISA
