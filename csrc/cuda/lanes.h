// The numbers of one packet, in the vocabulary of core/lanes.h. A rule then tests a whole packet
// and branches once, and its run-time choices are made once for all lanes.
#pragma once

#include <type_traits>

#include "cuda/intrinsics.h"

#define NG_EACH_LANE(Result, expression)                     \
  Result result;                                             \
  NG_UNROLL                                                  \
  for (int i = 0; i < N; ++i) result.lane[i] = (expression); \
  return result

namespace numguard::cuda {

template <int N>
struct Flags {
  bool lane[N];

  NG_DEVICE friend Flags operator&&(Flags a, Flags b) {
    NG_EACH_LANE(Flags, a.lane[i] & b.lane[i]);
  }
  NG_DEVICE friend Flags operator||(Flags a, Flags b) {
    NG_EACH_LANE(Flags, a.lane[i] | b.lane[i]);
  }
  NG_DEVICE friend Flags operator!(Flags a) { NG_EACH_LANE(Flags, !a.lane[i]); }
  NG_DEVICE friend bool any(Flags a) { return !all(!a); }
  NG_DEVICE friend bool all(Flags a) {
    bool result = true;
    NG_UNROLL
    for (int i = 0; i < N; ++i) result &= a.lane[i];
    return result;
  }
  NG_DEVICE unsigned bits() const {
    unsigned bits = 0;
    NG_UNROLL
    for (int i = 0; i < N; ++i) bits |= unsigned{lane[i]} << i;
    return bits;
  }
};

// x^y, to an ulp, in about 40 instructions: a third fewer than powf, which must meet every special
// case. It holds for a normal or zero x, |y| <= 16 and a normal result, and says if that was so.
NG_DEVICE bool plain_power(float x, float y, float& result) {
  // log2(x) = e + 2 atanh(s) / ln 2, kept as `high + low`.
  const uint32_t bits = bit_cast<uint32_t>(x), doublings = (bits - 0x3f3504f3) & 0xff800000;
  const float e = static_cast<float>(static_cast<int32_t>(doublings) >> 23);
  const float f = bit_cast<float>(bits - doublings) - 1, inverse = rough_reciprocal(f + 2);
  const float s = f * inverse, s_rest = fmaf(-s, f, fmaf(-2, s, f)) * inverse, z = s * s;
  constexpr double kScale = 2 * M_LOG2E;
  constexpr float kHigh = kScale, kLow = kScale - kHigh;
  const float tail = fmaf(fmaf(fmaf(kHigh / 9, z, kHigh / 7), z, kHigh / 5), z, kHigh / 3);
  const float high = fmaf(s, kHigh, e);
  const float low = fmaf(s, fmaf(z, tail, kLow), fmaf(s_rest, kHigh, fmaf(s, kHigh, e - high)));
  // The sum leaves the nearest whole number in the low bits.
  const float rounded = fmaf(y, high, 0x1.8p23f), whole = rounded - 0x1.8p23f;
  const float t = fmaf(y, low, fmaf(y, high, -whole));
  float series = 1.5252734e-5f;  // (ln 2)^k / k!
  series = fmaf(series, t, 1.5403530e-4f), series = fmaf(series, t, 1.3333558e-3f);
  series = fmaf(series, t, 9.6181291e-3f), series = fmaf(series, t, 5.5504109e-2f);
  series = fmaf(series, t, 2.4022651e-1f), series = fmaf(series, t, 6.9314718e-1f);
  const uint32_t scaled =
      bit_cast<uint32_t>(fmaf(series, t, 1)) + (bit_cast<uint32_t>(rounded) << 23);
  result = bits ? bit_cast<float>(scaled) : 0;
  return bits ? (bits - 0x00800000 < 0x7f000000) & (fabsf(y) <= 16) & (fabsf(whole) < 125) : y > 0;
}

// One copy serves every lane and kernel.
template <class C>
NG_SHARED_CODE C any_power(C x, C y) {
  return power(x, y);
}

template <class C, int N>
struct Lanes {
  using Scalar = C;
  using Mask = Flags<N>;
  C lane[N];

  Lanes() = default;
  NG_DEVICE explicit Lanes(C value) {
    NG_UNROLL
    for (int i = 0; i < N; ++i) lane[i] = value;
  }

#define NG_OPERATOR(Result, symbol)                           \
  NG_DEVICE friend Result operator symbol(Lanes a, Lanes b) { \
    NG_EACH_LANE(Result, a.lane[i] symbol b.lane[i]);         \
  }
#define NG_UNARY(name) \
  NG_DEVICE friend Lanes name(Lanes x) { NG_EACH_LANE(Lanes, numguard::name(x.lane[i])); }
#define NG_BINARY(name)                                        \
  NG_DEVICE friend Lanes name(Lanes x, Lanes y) {              \
    NG_EACH_LANE(Lanes, numguard::name(x.lane[i], y.lane[i])); \
  }
  // clang-format off
  NG_OPERATOR(Lanes, +) NG_OPERATOR(Lanes, -) NG_OPERATOR(Lanes, *) NG_OPERATOR(Lanes, /)
  NG_OPERATOR(Mask, <) NG_OPERATOR(Mask, <=) NG_OPERATOR(Mask, >) NG_OPERATOR(Mask, >=)
  NG_OPERATOR(Mask, ==)
  NG_UNARY(magnitude) NG_UNARY(round_down) NG_UNARY(square_root) NG_UNARY(logarithm)
  NG_UNARY(exponential) NG_UNARY(arc_sine) NG_UNARY(arc_cosine)
  NG_BINARY(with_sign) NG_BINARY(arc_tangent)
  // clang-format on
#undef NG_OPERATOR
#undef NG_UNARY
#undef NG_BINARY

                      NG_DEVICE friend Lanes operator-(Lanes a) {
    NG_EACH_LANE(Lanes, -a.lane[i]);
  }
  NG_DEVICE friend Lanes select(Mask mask, Lanes yes, Lanes no) {
    NG_EACH_LANE(Lanes, mask.lane[i] ? yes.lane[i] : no.lane[i]);
  }

  NG_DEVICE friend Lanes power(Lanes x, Lanes y) {
    if constexpr (sizeof(C) == 4) {
      Lanes plain;
      bool holds = true;
      NG_UNROLL
      for (int i = 0; i < N; ++i) holds &= plain_power(x.lane[i], y.lane[i], plain.lane[i]);
      if (NG_LIKELY(holds)) return plain;
    }
    NG_EACH_LANE(Lanes, any_power(x.lane[i], y.lane[i]));
  }
};

// A packet as it was loaded. Any other type would be taken apart at once, which waits for the load.
using Bits = Packet<uint32_t>;

template <class T>
using LanesOf = Lanes<Widened<T>, Packet<T>::kSize>;

template <class T>
NG_DEVICE LanesOf<T> widen_packet(const Bits& bits) {
  constexpr int N = Packet<T>::kSize;
  if constexpr (std::is_same_v<T, BFloat16>) {
    NG_EACH_LANE(LanesOf<T>,
                 bit_cast<float>(i % 2 ? bits.item[i / 2] & 0xffff0000 : bits.item[i / 2] << 16));
  } else {
    const auto packet = bit_cast<Packet<T>>(bits);
    NG_EACH_LANE(LanesOf<T>, widen(packet.item[i]));
  }
}

template <class T, int N>
NG_DEVICE auto narrow_packet(const Lanes<Widened<T>, N>& x) {
  if constexpr (sizeof(T) > 2) {
    return bit_cast<Bits>(x);
  } else {
    Packet<uint32_t, N / 2> bits;
    NG_UNROLL
    for (int i = 0; i < N / 2; ++i)
      bits.item[i] = bit_cast<uint32_t>(narrow_pair<T>(x.lane[2 * i], x.lane[2 * i + 1]));
    return bits;
  }
}

// `number(i)` gives each.
template <class T, class Number>
NG_DEVICE Bits packet_of(Number&& number) {
  if constexpr (sizeof(T) == 2) {
    T numbers[8];
    NG_UNROLL
    for (int i = 0; i < 8; ++i) numbers[i] = number(i);
    Bits bits;
    NG_UNROLL
    for (int i = 0; i < 4; ++i)
      bits.item[i] = numbers[2 * i].bits | uint32_t{numbers[2 * i + 1].bits} << 16;
    return bits;
  } else {
    Packet<T> packet;
    NG_UNROLL
    for (int i = 0; i < packet.kSize; ++i) packet.item[i] = number(i);
    return bit_cast<Bits>(packet);
  }
}

template <class T>
NG_DEVICE Bits repeated(T value) {
  return packet_of<T>([&](int) { return value; });
}

// Takes the first number off a packet and puts `last` behind the others. A loop that is not
// unrolled can walk a packet so, where an index would push it out of the registers.
template <class T>
NG_DEVICE T rotate(Bits& bits, T last) {
  const T first = bit_cast<Packet<T>>(bits).item[0];
  const Bits next = repeated(last);
  NG_UNROLL
  for (int i = 0; i < 4; ++i) {
    constexpr int kWords = sizeof(T) == 8 ? 2 : 1;
    const uint32_t above = i + kWords < 4 ? bits.item[i + kWords] : next.item[i];
    bits.item[i] = sizeof(T) == 2 ? bits.item[i] >> 16 | above << 16 : above;
  }
  return first;
}

// The first `live` numbers of a packet lie `step` bytes apart. `packed` says that they are adjacent
// and aligned.
template <class T>
NG_DEVICE Bits fetch(const char* from, int64_t step, int live, bool packed, T padding) {
  if (NG_LIKELY(packed && live >= Packet<T>::kSize)) return load<Bits>(from);
  return packet_of<T>([&](int i) { return i < live ? load<T>(from + i * step) : padding; });
}

template <class T>
NG_DEVICE void deposit(char* to, int64_t step, int live, bool packed, Bits bits) {
  if (NG_LIKELY(packed && live >= Packet<T>::kSize)) return store(to, bits);
  NG_NO_UNROLL
  for (int i = smaller(live, Packet<T>::kSize); i > 0; --i, to += step)
    store(to, rotate(bits, T{}));
}

}  // namespace numguard::cuda
