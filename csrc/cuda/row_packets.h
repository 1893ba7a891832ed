// A rule on a thread that has packets of one row. The rule sees a single lane, so that it does its
// work for the row once, and its terms are called for each number.
#pragma once

#include "cuda/row_group.h"

namespace numguard::cuda {

template <class T>
using OneLane = Lanes<Widened<T>, 1>;

// While it hopes, a rule stays on its fast path, and this notes whether it should have.
struct PacketTally : Tally {
  bool hopes = false, was_right = true;

  NG_DEVICE friend bool holds(Flags<1> mask, PacketTally& tally) {
    if (!tally.hopes) return mask.lane[0];
    return tally.was_right &= mask.lane[0], true;
  }
};

// The addresses of a thread's packets, or of its numbers.
struct Pieces {
  char* address;
  int64_t jump;

  NG_DEVICE char* next() {
    char* const current = computed_once(address);
    return address = current + jump, current;
  }
};

// A packet of the next numbers, of which only `count` need exist.
template <class T>
NG_DEVICE Bits gather(Pieces& from, int count, T padding) {
  return packet_of<T>([&](int i) {
    const char* const address = from.next();
    return i < count ? load<T>(address) : padding;
  });
}

template <class T>
NG_DEVICE void scatter(Pieces& to, int count, Bits bits) {
  const auto packet = bit_cast<Packet<T>>(bits);
  NG_UNROLL
  for (int i = 0; i < packet.kSize; ++i) {
    char* const address = to.next();
    if (i < count) store(address, packet.item[i]);
  }
}

template <class T, class Term>
NG_DEVICE LanesOf<T> each_number(Term&& term, Bits x_bits, Bits g_bits) {
  constexpr int N = Packet<T>::kSize;
  const LanesOf<T> x = widen_packet<T>(x_bits), g = widen_packet<T>(g_bits);
  NG_EACH_LANE(LanesOf<T>, term(OneLane<T>(x.lane[i]), OneLane<T>(g.lane[i])).lane[0]);
}

template <class T, class Value>
NG_DEVICE Bits hope_for_packet(Value&& value, Bits x, Bits g, PacketTally& tally) {
  tally.hopes = true;
  const Bits bits = narrow_packet<T>(each_number<T>(value, x, g));
  tally.hopes = false;
  return bits;
}

// Writes `count` gradients again with their repairs, from the operands, which the cache still has.
template <class T, class Value>
NG_DEVICE void repair_gradients(Value&& value, const RowJob& job, const RowStarts& start, int first,
                                int gap, int count, PacketTally& tally) {
  tally.lanes = 1;
  NG_NO_UNROLL
  for (; count > 0; --count, first += gap) {
    const auto address = [&](int k) { return start.of[k] + first * job.step[k]; };
    const auto number = [&](int k) { return OneLane<T>(widen(load<T>(address(k)))); };
    store(address(kRowOut), narrow<T>(value(number(kRowIn), number(kRowIncoming)).lane[0]));
  }
}

template <class C, int N, class Join>
NG_DEVICE C join_lanes(Lanes<C, N> x, Join join) {
  NG_UNROLL
  for (int half = N / 2; half > 0; half /= 2) {
    NG_UNROLL
    for (int i = 0; i < half; ++i) x.lane[i] = join(x.lane[i], x.lane[i + half]);
  }
  return x.lane[0];
}

template <class C, int N>
NG_DEVICE Lanes<C, N> first_lanes(Lanes<C, N> x, int count, C others) {
  using V = Lanes<C, N>;
  NG_EACH_LANE(V, i < count ? x.lane[i] : others);
}

}  // namespace numguard::cuda
