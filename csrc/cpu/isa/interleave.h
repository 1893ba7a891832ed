// Turning packs of short rows into one pack for each place of a row, and back.
//
// A width is split into factors of 2 and 3. Three packs of triples hold each place in distinct
// lanes, because the lane count shares no factor with 3. So two blends and one permutation collect
// it.
#pragma once

#include "cpu/isa/access.h"

namespace numguard::cpu::NG_ISA {

template <int kLanes>
struct Picks {
  // Takes from the second source the lanes in which pack `kPack` holds place `kPlace`.
  template <int kPack, int kPlace>
  struct Blend {
    static constexpr int from(int lane) {
      return (kPack * kLanes + lane) % 3 == kPlace ? kLanes + lane : lane;
    }
  };
  template <int kPlace>
  struct Collect {
    static constexpr int from(int lane) { return (3 * lane + kPlace) % kLanes; }
  };
  template <int kPlace>
  struct Spread {
    static constexpr int from(int lane) {
      while (lane % 3 != kPlace) lane += kLanes;
      return lane / 3;
    }
  };
  template <int kPack>
  struct Zip {
    static constexpr int from(int lane) { return (kPack * kLanes + lane) / 2 + lane % 2 * kLanes; }
  };
  template <int kPlace>
  struct Unzip {
    static constexpr int from(int lane) { return 2 * lane + kPlace; }
  };
};

template <int kPlace, int kFactor, class T>
NG_INLINE Pack<T> place_of(const Pack<T>* rows) {
  using P = Picks<Pack<T>::kLanes>;
  if constexpr (kFactor == 2) {
    return shuffle<typename P::template Unzip<kPlace>>(rows[0], rows[1]);
  } else {
    const Pack<T> two = shuffle<typename P::template Blend<1, kPlace>>(rows[0], rows[1]);
    const Pack<T> three = shuffle<typename P::template Blend<2, kPlace>>(two, rows[2]);
    return shuffle<typename P::template Collect<kPlace>>(three, three);
  }
}

template <int kPack, int kFactor, class T>
NG_INLINE Pack<T> rows_of(Pack<T> x, Pack<T> y, Pack<T> z) {
  using P = Picks<Pack<T>::kLanes>;
  if constexpr (kFactor == 2) {
    return shuffle<typename P::template Zip<kPack>>(x, y);
  } else {
    x = shuffle<typename P::template Spread<0>>(x, x);
    y = shuffle<typename P::template Spread<1>>(y, y);
    z = shuffle<typename P::template Spread<2>>(z, z);
    return shuffle<typename P::template Blend<kPack, 2>>(
        shuffle<typename P::template Blend<kPack, 1>>(x, y), z);
  }
}

// Place i goes to `places[i * step]`.
template <int kWidth, class T>
NG_INLINE void separate(const Pack<T>* rows, Pack<T>* places, int step = 1) {
  if constexpr (kWidth == 1) {
    places[0] = rows[0];
  } else {
    constexpr int kFactor = kWidth % 2 ? 3 : 2, kRest = kWidth / kFactor;
    static_assert(kWidth % kFactor == 0);
    Pack<T> parts[kFactor][kRest];
    NG_UNROLL
    for (int i = 0; i < kRest; ++i) {
      parts[0][i] = place_of<0, kFactor>(rows + i * kFactor);
      parts[1][i] = place_of<1, kFactor>(rows + i * kFactor);
      if constexpr (kFactor == 3) parts[2][i] = place_of<2, kFactor>(rows + i * kFactor);
    }
    NG_UNROLL
    for (int i = 0; i < kFactor; ++i) separate<kRest>(parts[i], places + i * step, step * kFactor);
  }
}

template <int kWidth, class T>
NG_INLINE void interleave(const Pack<T>* places, Pack<T>* rows, int step = 1) {
  if constexpr (kWidth == 1) {
    rows[0] = places[0];
  } else {
    constexpr int kFactor = kWidth % 2 ? 3 : 2, kRest = kWidth / kFactor;
    Pack<T> parts[kFactor][kRest];
    NG_UNROLL
    for (int i = 0; i < kFactor; ++i)
      interleave<kRest>(places + i * step, parts[i], step * kFactor);
    NG_UNROLL
    for (int i = 0; i < kRest; ++i) {
      const Pack<T> x = parts[0][i], y = parts[1][i], z = parts[kFactor - 1][i];
      rows[i * kFactor] = rows_of<0, kFactor>(x, y, z);
      rows[i * kFactor + 1] = rows_of<1, kFactor>(x, y, z);
      if constexpr (kFactor == 3) rows[i * kFactor + 2] = rows_of<2, kFactor>(x, y, z);
    }
  }
}

// One row for each lane, from memory in which they follow one another without a gap.
template <int kWidth, class C>
NG_INLINE void load_rows(const char* from, DType dtype, Pack<C>* places) {
  Pack<C> rows[kWidth];
  with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    NG_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      const char* const address = from + i * Pack<C>::kLanes * sizeof stored;
      if (i * kBytes % 64 == 0) prefetch(address, kPrefetchBytes);
      rows[i] = load_pack<decltype(stored)>(address);
    }
  });
  separate<kWidth>(rows, places);
}

template <int kWidth, class C>
NG_INLINE void store_rows(const Pack<C>* places, char* to, DType dtype) {
  Pack<C> rows[kWidth];
  interleave<kWidth>(places, rows);
  with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    NG_UNROLL
    for (int i = 0; i < kWidth; ++i)
      store_pack<decltype(stored)>(to + i * Pack<C>::kLanes * sizeof stored, rows[i]);
  });
}

// One number for each lane, at any stride.
template <class C>
NG_INLINE Pack<C> load_place(const char* from, DType dtype, int64_t stride, int64_t lanes) {
  if (stride == 0) return Pack<C>(load_float<C>(from, dtype));  // as the gradient of a sum is
  return load_lanes<C>(from, dtype, stride, lanes);
}

}  // namespace numguard::cpu::NG_ISA
