// The first positive root of a polynomial.
#pragma once

#include "core/lanes.h"

namespace numguard {

constexpr int kMaxDegree = 6;
using Polynomial = double[kMaxDegree + 1];

NG_INLINE double evaluate(const double* coefficients, int degree, double s) {
  double sum = 0;
  for (int i = degree; i >= 0; --i) sum = sum * s + coefficients[i];
  return sum;
}

// The least s > 0 at which a polynomial changes sign, or infinity. A polynomial is monotonic
// between the roots of its derivative, so each derivative's roots bracket those of the one before.
NG_INLINE double first_sign_change(const Polynomial& polynomial) {
  int degree = 0;
  bool has_negative = false;
  for (int i = 1; i <= kMaxDegree; ++i) {
    if (polynomial[i] != 0) degree = i;
    has_negative |= polynomial[i] < 0;
  }
  if (!has_negative) return kInfinity;
  double roots[kMaxDegree];
  int count = 0;
  for (int order = degree - 1; order >= 0; --order) {
    double derivative[kMaxDegree + 1];
    for (int i = 0; i + order <= degree; ++i) {
      derivative[i] = polynomial[i + order];
      for (int j = 1; j <= order; ++j) derivative[i] *= i + j;
    }
    const auto is_negative = [&](uint64_t bits) NG_LAMBDA {
      return evaluate(derivative, degree - order, bit_cast<double>(bits)) < 0;
    };
    int found = 0;
    uint64_t start = bit_cast<uint64_t>(1e-40);
    for (int piece = 0; piece <= count; ++piece) {
      const uint64_t end = bit_cast<uint64_t>(piece < count ? roots[piece] : 1e40);
      const bool starts_negative = is_negative(start);
      if (starts_negative != is_negative(end)) {
        // Positive doubles are ordered as their bits are, so this ends within 64 steps.
        uint64_t low = start, high = end;
        while (high - low > 1) {
          const uint64_t middle = low + (high - low) / 2;
          (is_negative(middle) == starts_negative ? low : high) = middle;
        }
        roots[found++] = bit_cast<double>(low);
      }
      start = end;
    }
    count = found;
  }
  return count ? roots[0] : kInfinity;
}

}  // namespace numguard
