// Reading pixels, and adding to their gradient, at an offset for each lane.
//
// Each function serves `count` pixels of a pack of places. `offsets` has one for each lane of each.
#pragma once

#include "cpu/isa/interleave.h"

namespace numguard::cpu::NG_ISA {

// Joins one `Number` from each offset into a pack of T's. Plain loads beat a gather instruction.
template <class T, class Number, int... kLane>
NG_INLINE Pack<Widened<T>> pick(const char* image, const uint32_t* offsets,
                                std::integer_sequence<int, kLane...>) {
  const Vector<Number, sizeof...(kLane)> picked = {
      load_vector<Number>(image + offsets[kLane] * sizeof(T))...};
  if constexpr (sizeof(T) > 2) {
    return (Vector<T>)picked;
  } else {
    return load_pack<T>(reinterpret_cast<const char*>(&picked));
  }
}

template <class T, class C = Widened<T>>
NG_INLINE void read_singles(const char* image, const uint32_t* offsets, int count,
                            Pack<C>* pixels) {
  constexpr int kLanes = Pack<C>::kLanes;
  using Number = std::conditional_t<sizeof(T) == 2, uint16_t, C>;
  for (int k = 0; k < count; ++k, offsets += kLanes)
    pixels[k] = pick<T, Number>(image, offsets, std::make_integer_sequence<int, kLanes>{});
}

// For where each odd pixel follows the even one in memory. It takes half the loads.
template <class T, class C = Widened<T>>
NG_INLINE void read_pairs(const char* image, const uint32_t* offsets, int count, Pack<C>* pixels) {
  constexpr int kLanes = Pack<C>::kLanes;
  using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, double>;
  for (int k = 0; k < count; k += 2, offsets += 2 * kLanes) {
    Pack<C> pairs[2];
    NG_UNROLL
    for (int i = 0; i < 2; ++i) {
      pairs[i] = pick<T, Pair>(image, offsets + i * kLanes / 2,
                               std::make_integer_sequence<int, kLanes / 2>{});
    }
    separate<2>(pairs, pixels + k);
  }
}

// `count` is at least the number of lanes.
template <class C>
NG_INLINE bool are_finite(const char* from, int64_t count) {
  constexpr int kLanes = Pack<C>::kLanes;
  PackMask<C> finite = is_finite(load_pack<C>(from + (count - kLanes) * sizeof(C)));
  for (int64_t i = 0; i < count - kLanes; i += kLanes)
    finite = finite && is_finite(load_pack<C>(from + i * sizeof(C)));
  return all(finite);
}

// For channels that are adjacent in memory. It reads as many as there are lanes, and puts the
// pixels of each after those of the one before.
template <class C>
__attribute__((noinline)) void read_channels(const char* image, DType dtype,
                                             const uint32_t* offsets, int count, Pack<C>* pixels) {
  constexpr int kLanes = Pack<C>::kLanes;
  for (int k = 0; k < count; ++k, offsets += kLanes) {
    Pack<C> by_place[kLanes];
    with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
      NG_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        by_place[lane] = load_pack<decltype(stored)>(image + offsets[lane] * sizeof stored);
    });
    separate<kLanes>(by_place, pixels + k, count);
  }
}

// Terms for the gradient of one channel, in runs of `kWidth` adjacent pixels.
//
// Neighbouring places share pixels, and a load that meets a store in flight stalls or is run again.
// So the terms wait here, and are then added a lane at a time, which puts neighbours far apart.
template <class C, int kWidth>
struct Terms {
  Pack<C> runs[kWidth];
  uint32_t offsets[Pack<C>::kLanes];
};

// Notes `g` times each weight, and moves `next` on.
template <class C, int kWidth>
NG_INLINE void note_terms(Terms<C, kWidth>*& next, Pack<C> g, const uint32_t* offsets,
                          const Pack<C>* weights, int count) {
  constexpr int kLanes = Pack<C>::kLanes;
#pragma GCC unroll 4
  for (int k = 0; k < count; k += kWidth, ++next) {
    Pack<C> terms[kWidth];
    NG_UNROLL
    for (int i = 0; i < kWidth; ++i) terms[i] = g * weights[k + i];
    interleave<kWidth>(terms, next->runs);
    store_vector(next->offsets, load_vector<Vector<uint32_t, kLanes>>(offsets + k * kLanes));
  }
}

template <class C, int kWidth>
__attribute__((noinline)) void add_terms(C* sums, const Terms<C, kWidth>* begin,
                                         const Terms<C, kWidth>* end) {
  using Run = std::conditional_t<kWidth == 1, C, Vector<C, 2>>;
  for (int lane = 0; lane < Pack<C>::kLanes; ++lane) {
#pragma GCC unroll 4
    for (const auto* own = begin; own < end; ++own) {
      C* const sum = sums + own->offsets[lane];
      store_vector(sum, load_vector<Run>(sum) + reinterpret_cast<const Run*>(own->runs)[lane]);
    }
  }
}

// `g` has a pack for each channel. Only the lanes in `live` and `inside` are added.
template <class C>
__attribute__((noinline)) void add_channels(C* sums, const Pack<C>* g, const uint32_t* offsets,
                                            const Pack<C>* weights, int count, unsigned live,
                                            const PackMask<C>* inside) {
  constexpr int kLanes = Pack<C>::kLanes;
  Pack<C> by_place[kLanes];
  separate<kLanes>(g, by_place);
  for (int k = 0; k < count; ++k, offsets += kLanes) {
    for (unsigned lanes = inside[k].bits() & live; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      C* const sum = sums + offsets[lane];
      const Pack<C> terms = by_place[lane] * Pack<C>(weights[k].raw[lane]);
      store_vector(sum, load_vector<Vector<C>>(sum) + terms.raw);
    }
  }
}

}  // namespace numguard::cpu::NG_ISA
