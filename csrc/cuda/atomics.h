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
NG_DEVICE void add_number(char* address, T value) {
  if constexpr (std::is_floating_point_v<T>) {
    atomic_add(reinterpret_cast<T*>(address), value);
  } else if constexpr (sizeof(T) >= 4) {
    using Held = typename Word<sizeof(T)>::Type;
    atomic_add(reinterpret_cast<Held*>(address), bit_cast<Held>(value));
  } else {
    atomic_update<T>(address, [&](T held) { return combine<Move::kSum>(held, value); });
  }
}

}  // namespace numguard::cuda
