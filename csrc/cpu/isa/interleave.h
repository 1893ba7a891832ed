// Turning rows of (x, y, z) into one pack for each coordinate, and back.
//
// Three packs of rows hold each coordinate in distinct lanes, because the lane count shares no
// factor with 3. So two blends and one permutation collect it.
#pragma once

#include "cpu/isa/pack.h"

namespace numguard::cpu::NG_ISA {

template <int kLanes>
struct Picks {
  // Takes from the second source the lanes in which pack `kPack` holds coordinate `kAxis`.
  template <int kPack, int kAxis>
  struct Blend {
    static constexpr int from(int lane) {
      return (kPack * kLanes + lane) % 3 == kAxis ? kLanes + lane : lane;
    }
  };
  template <int kAxis>
  struct Collect {
    static constexpr int from(int lane) { return (3 * lane + kAxis) % kLanes; }
  };
  template <int kAxis>
  struct Spread {
    static constexpr int from(int lane) {
      while (lane % 3 != kAxis) lane += kLanes;
      return lane / 3;
    }
  };
  template <int kPack>
  struct Zip {
    static constexpr int from(int lane) { return (kPack * kLanes + lane) / 2 + lane % 2 * kLanes; }
  };
};

template <int kAxis, class T>
NG_INLINE Pack<T> coordinate(const Pack<T> (&rows)[3]) {
  using P = Picks<Pack<T>::kLanes>;
  const Pack<T> two = shuffle<typename P::template Blend<1, kAxis>>(rows[0], rows[1]);
  const Pack<T> three = shuffle<typename P::template Blend<2, kAxis>>(two, rows[2]);
  return shuffle<typename P::template Collect<kAxis>>(three, three);
}

template <int kPack, class T>
NG_INLINE Pack<T> rows_of_three(Pack<T> x, Pack<T> y, Pack<T> z) {
  using P = Picks<Pack<T>::kLanes>;
  x = shuffle<typename P::template Spread<0>>(x, x);
  y = shuffle<typename P::template Spread<1>>(y, y);
  z = shuffle<typename P::template Spread<2>>(z, z);
  return shuffle<typename P::template Blend<kPack, 2>>(
      shuffle<typename P::template Blend<kPack, 1>>(x, y), z);
}

template <int kPack, class T>
NG_INLINE Pack<T> rows_of_two(Pack<T> x, Pack<T> y) {
  return shuffle<typename Picks<Pack<T>::kLanes>::template Zip<kPack>>(x, y);
}

template <int kLanes, int kAxis>
struct Unzip {
  static constexpr int from(int lane) { return 2 * lane + kAxis; }
};

template <int kAxis, class T>
NG_INLINE Pack<T> coordinate_of_two(Pack<T> first, Pack<T> second) {
  return shuffle<Unzip<Pack<T>::kLanes, kAxis>>(first, second);
}

}  // namespace numguard::cpu::NG_ISA
