// Writes to memory that other threads may be writing too.
#pragma once

#include <type_traits>

#include "cuda/intrinsics.h"

namespace numguard::cuda {

// Replaces a number by `function` of it. If that changes nothing it writes nothing, which spares
// a maximum nearly all of its swaps.
template <class T, class Function>
NG_DEVICE void atomic_update(char* address, Function&& function) {
  using Held = typename Word<sizeof(T)>::Type;
  for (Held held = load_latest<Held>(address);;) {
    const Held wanted = bit_cast<Held>(function(bit_cast<T>(held)));
    if (wanted == held) return;
    const Held seen = compare_and_swap(reinterpret_cast<Held*>(address), held, wanted);
    if (seen == held) return;
    held = seen;
  }
}

template <class T>
NG_DEVICE void add_pair(char* address, Packet<T, 2> pair) {
  if (try_native_add(address, pair)) return;
  atomic_update<Packet<T, 2>>(address, [&](Packet<T, 2> held) {
    return narrow_pair<T>(widen(held.item[0]) + widen(pair.item[0]),
                          widen(held.item[1]) + widen(pair.item[1]));
  });
}

// The hardware adds 16-bit floats in aligned pairs. A lone one adds -0, which changes nothing, to
// its neighbour, unless that lies outside the tensor: from `begin` to `end`.
template <class T>
NG_DEVICE void add_number(char* address, T value, const char* begin, const char* end) {
  if constexpr (std::is_floating_point_v<T>) {
    atomic_add(reinterpret_cast<T*>(address), value);
  } else if constexpr (sizeof(T) >= 4) {
    using Held = typename Word<sizeof(T)>::Type;
    atomic_add(reinterpret_cast<Held*>(address), bit_cast<Held>(value));
  } else {
    if constexpr (!std::is_integral_v<T>) {
      const bool second = !is_aligned(address, 4);
      char* const pair = address - 2 * second;
      const T nothing{0x8000};
      if (NG_LIKELY(pair >= begin && pair + 4 <= end))
        return add_pair<T>(pair, {{second ? nothing : value, second ? value : nothing}});
    }
    atomic_update<T>(address, [&](T held) { return combine<Move::kSum>(held, value); });
  }
}

}  // namespace numguard::cuda
