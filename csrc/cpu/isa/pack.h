// SIMD packs that speak the vocabulary of core/lanes.h, on the compiler's vector extensions.
#pragma once

#include <type_traits>
#include <utility>

#include "core/lanes.h"

#ifdef __SSE2__
// GCC 12 warns about the deliberately undefined operands inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace numguard::cpu::NG_ISA {

constexpr int kBytes = NG_VECTOR_BYTES;

#if defined(__AVX512F__) && NG_VECTOR_BYTES == 64
#define NG_X86(name) _mm512_##name
#elif defined(__AVX2__) && NG_VECTOR_BYTES == 32
#define NG_X86(name) _mm256_##name
#elif defined(__SSE2__) && NG_VECTOR_BYTES == 16
#define NG_X86(name) _mm_##name
#endif

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};
template <class T, int kCount = kBytes / sizeof(T)>
using Vector = typename VectorOf<T, kCount>::type;

template <class V>
NG_INLINE V load_vector(const void* address) {
  V vector;
  memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class V>
NG_INLINE void store_vector(void* address, V vector) {
  memcpy(address, &vector, sizeof vector);
}

// Note [Copies]
// GCC copies a trivial struct in 16-byte pieces, and the wide load that follows then stalls for
// longer than a whole rule takes. With copies written out, each pack moves as one register.

template <class T>
struct PackMask {
  static constexpr int kLanes = kBytes / sizeof(T);
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  Vector<Int> raw;

  PackMask() = default;
  NG_INLINE PackMask(Vector<Int> raw) : raw(raw) {}
  NG_INLINE PackMask(const PackMask& other) : raw(other.raw) {}
  NG_INLINE void operator=(const PackMask& other) { raw = other.raw; }

  NG_INLINE static PackMask first(int64_t lanes) {
    Vector<Int> places;
    for (int lane = 0; lane < kLanes; ++lane) places[lane] = lane;
    return {places < static_cast<Int>(lanes)};
  }

  NG_INLINE unsigned bits() const {
#if defined(NG_X86) && NG_VECTOR_BYTES == 64
    if constexpr (sizeof(T) == 4) return _mm512_movepi32_mask((__m512i)raw);
    return _mm512_movepi64_mask((__m512i)raw);
#elif defined(NG_X86)
    if constexpr (sizeof(T) == 4) return NG_X86(movemask_ps)((Vector<float>)raw);
    return NG_X86(movemask_pd)((Vector<double>)raw);
#else
    unsigned bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= raw[lane] & 1u << lane;
    return bits;
#endif
  }

  NG_INLINE friend PackMask operator&&(PackMask a, PackMask b) { return {a.raw & b.raw}; }
  NG_INLINE friend PackMask operator||(PackMask a, PackMask b) { return {a.raw | b.raw}; }
  NG_INLINE friend PackMask operator!(PackMask a) { return {~a.raw}; }
  NG_INLINE friend bool all(PackMask a) { return a.bits() == (1u << kLanes) - 1; }
  NG_INLINE friend bool any(PackMask a) { return a.bits() != 0; }
};

template <class T>
struct Pack {
  using Scalar = T;
  using Mask = PackMask<T>;
  using Int = typename Mask::Int;
  static constexpr int kLanes = Mask::kLanes;
  static constexpr Int kSignBit = Int{-1} * (Int{1} << (8 * sizeof(T) - 2)) * 2;
  Vector<T> raw;

  Pack() = default;
  NG_INLINE Pack(Vector<T> raw) : raw(raw) {}
  NG_INLINE Pack(const Pack& other) : raw(other.raw) {}
  NG_INLINE Pack& operator=(const Pack& other) { return raw = other.raw, *this; }
  // Subtracting 0 broadcasts, and unlike adding it keeps -0.
  NG_INLINE explicit Pack(T value) : raw(value - Vector<T>{}) {}

  NG_INLINE static Pack from_bits(Vector<Int> bits) { return (Vector<T>)bits; }
  NG_INLINE Vector<Int> bits() const { return (Vector<Int>)raw; }

  NG_INLINE friend Pack operator+(Pack a, Pack b) { return a.raw + b.raw; }
  NG_INLINE friend Pack operator-(Pack a, Pack b) { return a.raw - b.raw; }
  NG_INLINE friend Pack operator*(Pack a, Pack b) { return a.raw * b.raw; }
  NG_INLINE friend Pack operator/(Pack a, Pack b) { return a.raw / b.raw; }
  NG_INLINE friend Pack operator-(Pack a) { return -a.raw; }
  NG_INLINE friend Mask operator<(Pack a, Pack b) { return {a.raw < b.raw}; }
  NG_INLINE friend Mask operator<=(Pack a, Pack b) { return {a.raw <= b.raw}; }
  NG_INLINE friend Mask operator>(Pack a, Pack b) { return {a.raw > b.raw}; }
  NG_INLINE friend Mask operator>=(Pack a, Pack b) { return {a.raw >= b.raw}; }
  NG_INLINE friend Mask operator==(Pack a, Pack b) { return {a.raw == b.raw}; }

  NG_INLINE friend Pack select(Mask mask, Pack yes, Pack no) {
#if defined(NG_X86) && NG_VECTOR_BYTES == 32
    return mask.raw < 0 ? yes.raw : no.raw;  // one blend
#else
#if defined(NG_X86) && NG_VECTOR_BYTES == 16
    // GCC 12 may rebuild this as a 64-bit comparison, which SSE2 lacks, and then crashes.
    if constexpr (sizeof(T) == 8) asm("" : "+x"(mask.raw));
#endif
    return from_bits((mask.raw & yes.bits()) | (~mask.raw & no.bits()));
#endif
  }
  // If `b` is NaN, `a`.
  NG_INLINE friend Pack maximum(Pack a, Pack b) {
#ifdef NG_X86
    if constexpr (sizeof(T) == 4) {
      return NG_X86(max_ps)(b.raw, a.raw);
    } else {
      return NG_X86(max_pd)(b.raw, a.raw);
    }
#else
    return select(b > a, b, a);
#endif
  }
  NG_INLINE friend Pack magnitude(Pack x) { return from_bits(x.bits() & ~kSignBit); }
  NG_INLINE friend Pack with_sign(Pack x, Pack from) {
    return from_bits((x.bits() & ~kSignBit) | (from.bits() & kSignBit));
  }

  NG_INLINE friend Pack square_root(Pack x) {
#ifdef NG_X86
    if constexpr (sizeof(T) == 4) {
      return NG_X86(sqrt_ps)(x.raw);
    } else {
      return NG_X86(sqrt_pd)(x.raw);
    }
#else
    for (int lane = 0; lane < kLanes; ++lane) x.raw[lane] = numguard::square_root(x.raw[lane]);
    return x;
#endif
  }

  // Fused where the CPU can. Only polynomials use it: other formulas must round as torch's do.
  NG_INLINE friend Pack multiply_add(Pack a, Pack b, Pack c) {
#if defined(NG_X86) && defined(__FMA__)
    if constexpr (sizeof(T) == 4) {
      return NG_X86(fmadd_ps)(a.raw, b.raw, c.raw);
    } else {
      return NG_X86(fmadd_pd)(a.raw, b.raw, c.raw);
    }
#else
    return a * b + c;
#endif
  }

  NG_INLINE friend Pack round_down(Pack x) {
#if defined(NG_X86) && defined(__AVX2__)
    if constexpr (sizeof(T) == 4) {
      return NG_X86(floor_ps)(x.raw);
    } else {
      return NG_X86(floor_pd)(x.raw);
    }
#else
    // From this magnitude on every number is whole, so adding it rounds to the nearest one.
    const Pack whole(sizeof(T) == 4 ? 0x1p23 : 0x1p52), shift = with_sign(whole, x);
    const Pack nearest = x + shift - shift;
    return select(magnitude(x) < whole, select(nearest > x, nearest - Pack(1), nearest), x);
#endif
  }

  NG_INLINE double total() const {
    double sums[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] = raw[lane];
    NG_UNROLL
    for (int half = kLanes / 2; half > 0; half /= 2) {
      for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    }
    return sums[0];
  }
};

// Counts events in the lanes that hold real data, and keeps the lowest position of any.
struct Tally {
  Counts counts;
  unsigned live = ~0u;
  int64_t position = 0, lane_step = 1;

  NG_INLINE void use_lanes(int64_t lanes) { live = (1u << lanes) - 1; }

  template <class T>
  NG_INLINE void add(Reason reason, PackMask<T> mask) {
    const unsigned bits = mask.bits() & live;
    counts.add(reason, __builtin_popcount(bits));
    if (position < counts.first_position() && bits)
      counts.note(position + __builtin_ctz(bits) * lane_step);
  }
};

// Lane i of the result is lane `Pick::from(i)` of `a` followed by `b`.
template <class Pick, class T, int... kLane>
NG_INLINE Pack<T> shuffle(Pack<T> a, Pack<T> b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a.raw, b.raw, Pick::from(kLane)...);
#else
  constexpr Vector<typename Pack<T>::Int> kPicks = {Pick::from(kLane)...};
  return __builtin_shuffle(a.raw, b.raw, kPicks);
#endif
}

template <class Pick, class T>
NG_INLINE Pack<T> shuffle(Pack<T> a, Pack<T> b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, Pack<T>::kLanes>{});
}

template <int kDistance>
struct Across {
  static constexpr int from(int lane) { return lane ^ kDistance; }
};

// Every lane gets all of them, joined.
template <class T, class Join, int kDistance = Pack<T>::kLanes / 2>
NG_INLINE Pack<T> join_lanes(Pack<T> x, Join join) {
  x = join(x, shuffle<Across<kDistance>>(x, x));
  if constexpr (kDistance > 1) x = join_lanes<T, Join, kDistance / 2>(x, join);
  return x;
}

}  // namespace numguard::cpu::NG_ISA
