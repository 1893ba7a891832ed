// The first positive root of a polynomial.
//
// A `Search` is 2^`bits` threads, or one for a single bit, which find that many bits of a root at
// each step. Each has its `rank`, and `count(flag)` says for how many of them the flag is set.
#pragma once

#include "core/lanes.h"

namespace numguard {

constexpr int kMaxDegree = 6;
using Polynomial = double[kMaxDegree + 1];

struct Bisection {
  static constexpr int bits = 1, rank = 0;
  NG_INLINE static int count(bool flag) { return flag; }
};

// The last bits of a double, which do not change the float that it rounds to unless all are 0.
constexpr int kBitsBeyondFloat = 28;

struct Derivative {
  Polynomial c;
  int degree;

  NG_INLINE Derivative(const Polynomial& polynomial, int whole_degree, int order)
      : degree(whole_degree - order) {
    NG_UNROLL
    for (int i = 0; i <= kMaxDegree; ++i) c[i] = polynomial[i];
    NG_NO_UNROLL
    for (; order > 0; --order) {
      NG_UNROLL
      for (int i = 0; i < kMaxDegree; ++i) c[i] = (i + 1) * c[i + 1];
      c[kMaxDegree] = 0;
    }
  }

  // At the double with these bits. Positive doubles are ordered as their bits are.
  NG_INLINE bool is_negative(uint64_t bits) const {
    const double s = bit_cast<double>(bits);
    double sum = c[3];
    if (degree > 3) sum = multiply_add(multiply_add(multiply_add(c[6], s, c[5]), s, c[4]), s, sum);
    return multiply_add(multiply_add(multiply_add(sum, s, c[2]), s, c[1]), s, c[0]) < 0;
  }

  // Given that the sign changes once between the two.
  template <class Search>
  NG_INLINE uint64_t root(uint64_t start, uint64_t end, bool starts_negative, int ignored_bits,
                          const Search& search) const {
    uint64_t low = 0;
    NG_NO_UNROLL
    for (int shift = 63; shift > ignored_bits;) {
      shift = larger(shift - search.bits, ignored_bits);
      const uint64_t trial = low + (uint64_t(search.rank + 1) << shift);
      const bool keeps_sign = is_negative(trial) == starts_negative;
      low += uint64_t(search.count((trial <= start) | ((trial < end) & keeps_sign))) << shift;
    }
    return larger(low + (ignored_bits > 0), start);
  }
};

// The least s > 0 at which a polynomial changes sign, or infinity. A polynomial is monotonic
// between the roots of its derivative, so each derivative's roots bracket those of the one before.
template <class Search>
NG_INLINE double first_sign_change(const Polynomial& polynomial, int ignored_bits,
                                   const Search& search) {
  int degree = 0;
  bool has_negative = false;
  NG_UNROLL
  for (int i = 1; i <= kMaxDegree; ++i) {
    if (polynomial[i] != 0) degree = i;
    has_negative |= polynomial[i] < 0;
  }
  if (!has_negative) return kInfinity;
  uint64_t roots[kMaxDegree];
  int count = 0;
  NG_NO_UNROLL
  for (int order = degree - 1; order >= 0; --order) {
    const Derivative derivative(polynomial, degree, order);
    int found = 0;
    uint64_t start = bit_cast<uint64_t>(1e-40);
    bool starts_negative = derivative.is_negative(start);
    NG_NO_UNROLL
    for (int piece = 0; piece <= count; ++piece) {
      const uint64_t end = piece < count ? roots[piece] : bit_cast<uint64_t>(1e40);
      const bool ends_negative = derivative.is_negative(end);
      if (starts_negative != ends_negative) {
        const uint64_t root = derivative.root(start, end, starts_negative, ignored_bits, search);
        if (order == 0) return bit_cast<double>(root);
        roots[found++] = root;
      }
      start = end, starts_negative = ends_negative;
    }
    count = found;
  }
  return kInfinity;
}

}  // namespace numguard
