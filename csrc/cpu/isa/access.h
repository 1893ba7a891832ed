// Moving packs to and from memory of any float dtype and stride.
#pragma once

#include "cpu/isa/pack.h"

namespace numguard::cpu::NG_ISA {

constexpr int kFloatLanes = Pack<float>::kLanes;
using Shorts = Vector<uint16_t, kFloatLanes>;

template <class T>
NG_INLINE Pack<Widened<T>> load_pack(const char* address) {
  if constexpr (sizeof(T) > 2) {
    return load_vector<Vector<T>>(address);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
#if defined(NG_X86) && defined(__AVX2__)
    const auto wide = (Vector<uint32_t>)NG_X86(cvtepu16_epi32)(
        load_vector<Vector<long long, kBytes / 16>>(address));
#else
    const auto wide = __builtin_convertvector(load_vector<Shorts>(address), Vector<uint32_t>);
#endif
    return (Vector<float>)(wide << 16);
  } else {
#if defined(NG_X86) && defined(__F16C__)
    return NG_X86(cvtph_ps)(load_vector<Vector<long long, kBytes / 16>>(address));
#else
    Vector<float> raw;
    for (int lane = 0; lane < kFloatLanes; ++lane) raw[lane] = widen(at<Half>(address + 2 * lane));
    return raw;
#endif
  }
}

template <class T>
NG_INLINE void store_pack(char* address, Pack<Widened<T>> pack) {
  if constexpr (sizeof(T) > 2) {
    store_vector(address, pack.raw);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto bits = (Vector<uint32_t>)pack.bits();
    const Pack<float> rounded = (Vector<float>)(bits + 0x7fff + (bits >> 16 & 1));
    const auto wide =
        (Vector<uint32_t>)select(pack == pack, rounded, Pack<float>(__builtin_nanf(""))).bits() >>
        16;
#if defined(NG_X86) && NG_VECTOR_BYTES == 32
    store_vector(address, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)wide),
                                           _mm256_extracti128_si256((__m256i)wide, 1)));
#else
    store_vector(address, __builtin_convertvector(wide, Shorts));
#endif
  } else {
#if defined(NG_X86) && defined(__F16C__)
    store_vector(address, NG_X86(cvtps_ph)(pack.raw, _MM_FROUND_TO_NEAREST_INT));
#else
    for (int lane = 0; lane < kFloatLanes; ++lane)
      at<Half>(address + 2 * lane) = narrow<Half>(pack.raw[lane]);
#endif
  }
}

// Converts `count` stored numbers into `to`.
template <class C>
NG_INLINE void read_run(const char* from, DType dtype, int64_t stride, int64_t count, C* to) {
  with_float_type(dtype, [&](auto stored) NG_LAMBDA {
    using T = decltype(stored);
    int64_t i = 0;
    if constexpr (std::is_same_v<Widened<T>, C>) {
      constexpr int kLanes = Pack<C>::kLanes;
      if (stride == sizeof(T)) {
        for (; i + kLanes <= count; i += kLanes)
          store_vector(to + i, load_pack<T>(from + i * sizeof(T)).raw);
      } else if (stride == 0 && count >= kLanes) {
        const Pack<C> same(widen(at<T>(from)));
        for (; i + kLanes <= count; i += kLanes) store_vector(to + i, same.raw);
      }
    }
    for (; i < count; ++i) to[i] = static_cast<C>(widen(at<T>(from + i * stride)));
  });
}

template <class C>
NG_INLINE void write_run(const C* from, int64_t count, char* to, DType dtype, int64_t stride) {
  if (dtype == DType::kBool && stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = from[i] != 0;
  } else if (dtype == DType::kBool) {
    for (int64_t i = 0; i < count; ++i) to[i * stride] = from[i] != 0;
  } else if (dtype == DType::kInt64) {
    for (int64_t i = 0; i < count; ++i)
      at<int64_t>(to + i * stride) = static_cast<int64_t>(from[i]);
  } else {
    with_float_type(dtype, [&](auto stored) NG_LAMBDA {
      using T = decltype(stored);
      int64_t i = 0;
      if constexpr (std::is_same_v<Widened<T>, C>) {
        constexpr int kLanes = Pack<C>::kLanes;
        for (; stride == sizeof(T) && i + kLanes <= count; i += kLanes) {
          store_pack<T>(to + i * sizeof(T), load_vector<Vector<C>>(from + i));
        }
      }
      for (; i < count; ++i) at<T>(to + i * stride) = narrow<T>(static_cast<Widened<T>>(from[i]));
    });
  }
}

// Calls `body` with the storage type, for a dtype that is computed in C.
template <class C, class Body>
NG_INLINE auto with_storage(DType dtype, Body&& body) {
  if constexpr (sizeof(C) == 4) {
    if (dtype == DType::kFloat16) return body(Half{});
    if (dtype == DType::kBFloat16) return body(BFloat16{});
  }
  return body(C{});
}

// Lanes past `count` repeat lane 0, so that they stay off the rules' slow paths.
template <class C>
__attribute__((noinline)) Pack<C> gather_lanes(const char* from, DType dtype, int64_t stride,
                                               int64_t count) {
  return with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    using T = decltype(stored);
    if constexpr (sizeof(T) == 2) {
      Shorts bits;
      NG_UNROLL
      for (int lane = 0; lane < kFloatLanes; ++lane)
        bits[lane] = at<uint16_t>(from + (lane < count ? lane * stride : 0));
      return load_pack<T>(reinterpret_cast<const char*>(&bits));
    } else {
      Vector<C> raw;
      NG_UNROLL
      for (int lane = 0; lane < Pack<C>::kLanes; ++lane)
        raw[lane] = at<C>(from + (lane < count ? lane * stride : 0));
      return Pack<C>(raw);
    }
  });
}

template <class C>
__attribute__((noinline)) void scatter_lanes(Pack<C> pack, char* to, DType dtype, int64_t stride,
                                             int64_t count) {
  with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    using T = decltype(stored);
    T numbers[Pack<C>::kLanes];
    store_pack<T>(reinterpret_cast<char*>(numbers), pack);
    for (int lane = 0; lane < count; ++lane) at<T>(to + lane * stride) = numbers[lane];
  });
}

template <class C>
NG_INLINE Pack<C> load_lanes(const char* from, DType dtype, int64_t stride, int64_t count) {
  return with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    if (NG_LIKELY(count == Pack<C>::kLanes && stride == sizeof stored))
      return load_pack<decltype(stored)>(from);
    return gather_lanes<C>(from, dtype, stride, count);
  });
}

template <class C>
NG_INLINE void store_lanes(Pack<C> pack, char* to, DType dtype, int64_t stride, int64_t count) {
  with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
    if (NG_LIKELY(count == Pack<C>::kLanes && stride == sizeof stored))
      return store_pack<decltype(stored)>(to, pack);
    scatter_lanes(pack, to, dtype, stride, count);
  });
}

template <class C>
NG_INLINE void store_mask(PackMask<C> mask, char* to, int64_t stride, int64_t count) {
  const unsigned bits = mask.bits();
  for (int lane = 0; lane < count; ++lane) to[lane * stride] = bits >> lane & 1;
}

// How far ahead the streaming loops ask for memory. Hardware prefetchers stop at each 4 KB page.
constexpr int64_t kPrefetchBytes = 1024;

NG_INLINE void prefetch(const void* address, int64_t ahead = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead));
}

}  // namespace numguard::cpu::NG_ISA
