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

// These three add `g` times each weight, and are the counterparts of the three above.
template <class C>
__attribute__((noinline)) void add_singles(C* sums, Pack<C> g, const uint32_t* offsets,
                                           const Pack<C>* weights, int count) {
  constexpr int kLanes = Pack<C>::kLanes;
  for (int k = 0; k < count; ++k, offsets += kLanes) {
    C terms[kLanes];
    store_vector(terms, (g * weights[k]).raw);
    asm("" : "+m"(terms));  // loading a lane costs less than extracting it
    NG_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) sums[offsets[lane]] += terms[lane];
  }
}

// A load stalls if it overlaps half of a pair that was just stored. So where there are lanes
// enough, those that follow one another are far apart.
constexpr int kPairSpacing = kFloatLanes >= 16 ? 4 : 1;

NG_INLINE bool pairs_are_apart(const uint32_t* offsets) {
  return offsets[kPairSpacing] - offsets[0] + 1 > 2;
}

template <class C>
__attribute__((noinline)) void add_pairs(C* sums, Pack<C> g, const uint32_t* offsets,
                                         const Pack<C>* weights, int count) {
  constexpr int kLanes = Pack<C>::kLanes;
  using Pair = Vector<C, 2>;
  for (int k = 0; k < count; k += 2, offsets += 2 * kLanes) {
    const Pack<C> both[] = {g * weights[k], g * weights[k + 1]};
    Pack<C> terms[2];
    interleave<2>(both, terms);
    asm("" : "+m"(terms));
    NG_UNROLL
    for (int turn = 0; turn < kLanes; ++turn) {
      const int lane = turn * kPairSpacing % kLanes + turn * kPairSpacing / kLanes;
      C* const sum = sums + offsets[lane];
      store_vector(sum, load_vector<Pair>(sum) + reinterpret_cast<const Pair*>(terms)[lane]);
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
