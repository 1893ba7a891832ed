// Vectorised exp, log, pow and inverse trigonometry. Finite results are within 2 units in the last
// place.
#pragma once

#include "cpu/isa/pack.h"

namespace numguard::cpu::NG_ISA {

// c[0] + c[1] z + ... over the first `kTerms`, as two interleaved chains to halve the latency.
template <int kTerms, class T>
NG_INLINE Pack<T> polynomial(Pack<T> z, const double* c) {
  const Pack<T> z2 = z * z;
  Pack<T> chains[2];
  NG_UNROLL
  for (int i = kTerms - 1; i >= 0; --i) {
    const Pack<T> term(static_cast<T>(c[i]));
    chains[i % 2] = i + 2 >= kTerms ? term : multiply_add(chains[i % 2], z2, term);
  }
  return multiply_add(chains[1], z, chains[0]);
}

// Chebyshev fits of (f(t) / t - 1) / z with z = t^2: asin for z <= 1/4, atan for t <= tan(pi/8).
constexpr double kAsinSingle[] = {0.166666663,  0.0750009454, 0.0445994015,
                                  0.0311006627, 0.0171492384, 0.0336908472};
constexpr double kAsinDouble[] = {0.16666666666666669,  0.07499999999998433,  0.04464285714635543,
                                  0.030381944138531247, 0.02237217294214989,  0.017352392720869973,
                                  0.013971212973552933, 0.011479177415184906, 0.01032281435018578,
                                  0.005457506718640358, 0.01740087944269402,  -0.014851887071247204,
                                  0.028757851367421566};
constexpr double kAtanSingle[] = {-0.333333318, 0.199995402, -0.142639464, 0.107436316,
                                  -0.0645159726};
constexpr double kAtanDouble[] = {-0.3333333333333333,  0.19999999999995513,  -0.1428571428466518,
                                  0.11111111015146714,  -0.0909090457366906,  0.07692183087342026,
                                  -0.06664509989818045, 0.058581362519061465, -0.05085383488842831,
                                  0.03922974453661223,  -0.019174543572021332};
// Taylor series: (2 atanh(s) - 2 s) / s^3 in s^2, and exp.
constexpr double kAtanh[] = {2. / 3,  2. / 5,  2. / 7,  2. / 9,  2. / 11,
                             2. / 13, 2. / 15, 2. / 17, 2. / 19, 2. / 21};
constexpr double kExp[] = {1,
                           1,
                           1. / 2,
                           1. / 6,
                           1. / 24,
                           1. / 120,
                           1. / 720,
                           1. / 5040,
                           1. / 40320,
                           1. / 362880,
                           1. / 3628800,
                           1. / 39916800,
                           1. / 479001600,
                           1. / 6227020800};

// e^x times 2^lift, where that is a normal number.
template <class T>
NG_INLINE Pack<T> lifted_exponential(Pack<T> x, Pack<T> lift) {
  using P = Pack<T>;
  using Bits = Vector<std::make_unsigned_t<typename P::Int>>;
  constexpr bool kSingle = sizeof(T) == 4;
  // The sum leaves the doublings, with their bias, in the low bits.
  const P rounder = P(kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023) + lift;
  const P rounded = multiply_add(x, P(M_LOG2E), rounder), halvings = rounder - rounded;
  const P rest =
      multiply_add(halvings, P(1.428606820309417232e-6), multiply_add(halvings, P(0x1.62e4p-1), x));
  const P doublings = (Vector<T>)((Bits)rounded.bits() << (kSingle ? 23 : 52));
  return multiply_add(rest, polynomial<kSingle ? 7 : 13>(rest, kExp + 1), P(1)) * doublings;
}

// For `x` of at most 0, or NaN. The lift has a subnormal result rounded only once.
template <class T>
NG_INLINE Pack<T> decay(Pack<T> x) {
  using P = Pack<T>;
  // Arithmetic that underflows is slow, and masked scores are common.
  const auto vanishes = x < P(sizeof(T) == 4 ? -104 : -746);
  return keep_if(!vanishes, lifted_exponential(keep_if(!vanishes, x), P(64)) * P(0x1p-64));
}

template <class T>
NG_INLINE Pack<T> exponential(Pack<T> x) {
  using P = Pack<T>;
  if (NG_LIKELY(all(magnitude(x) < P(sizeof(T) == 4 ? 86 : 707))))
    return lifted_exponential(x, P(0));
  const P too_large(sizeof(T) == 4 ? 89 : 710);
  const auto grows = x > P(0);
  const P grown = lifted_exponential(keep_if(grows, select(x > too_large, too_large, x)), P(-2));
  return select(grows, grown * P(4), decay(keep_if(!grows, x)));
}

// For a positive normal `x`, whose true value is x / 2^lift.
template <int kTerms, class T>
NG_INLINE Pack<T> logarithm_of_normal(Pack<T> x, Pack<T> lift) {
  using P = Pack<T>;
  using Bits = Vector<std::make_unsigned_t<typename P::Int>>;
  constexpr int kFraction = sizeof(T) == 4 ? 23 : 52, kBias = sizeof(T) == 4 ? 127 : 1023;
  // Split x as 2^e * m, with m between sqrt(1/2) and sqrt(2).
  const Bits low = (Bits)P(M_SQRT1_2).bits(), moved = (Bits)x.bits() + ((Bits)P(1).bits() - low);
  const P whole(sizeof(T) == 4 ? 0x1p23 : 0x1p52);
  const P e = P((Vector<T>)(moved >> kFraction | (Bits)whole.bits())) - (whole + P(kBias)) - lift;
  const P f = P((Vector<T>)((moved & (((Bits{} + 1) << kFraction) - 1)) + low)) - P(1);
  // log(1 + f) = 2 atanh(s), arranged so that the leading term, f, is exact.
  const P s = f / (f + P(2)), z = s * s;
  const P correction = s * multiply_add(z, polynomial<kTerms>(z, kAtanh), -f);
  const P ln2_high(0x1.62e4p-1), ln2_low(1.428606820309417232e-6);
  return multiply_add(e, ln2_high, f + multiply_add(e, ln2_low, correction));
}

// For a positive finite `x`. Other lanes get any value.
template <class T>
NG_INLINE Pack<T> logarithm(Pack<T> x) {
  using P = Pack<T>;
  constexpr int kTerms = sizeof(T) == 4 ? 4 : 10;
  const auto subnormal = x < P(sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022) && x > P(0);
  if (NG_LIKELY(!any(subnormal))) return logarithm_of_normal<kTerms>(x, P(0));
  return logarithm_of_normal<kTerms>(select(subnormal, x * P(0x1p64), x),
                                     keep_if(subnormal, P(64)));
}

template <class T>
__attribute__((noinline)) Pack<T> power_by_lane(Pack<T> x, Pack<T> y) {
  for (int lane = 0; lane < Pack<T>::kLanes; ++lane) {
    x.raw[lane] = numguard::power(x.raw[lane], y.raw[lane]);
  }
  return x;
}

// exp(y log x) needs more bits than a double has, and libm is as fast as a vector version with
// them.
NG_INLINE Pack<double> power(Pack<double> x, Pack<double> y) { return power_by_lane(x, y); }

NG_INLINE Pack<float> power(Pack<float> x, Pack<float> y) {
  using P = Pack<float>;
  using D = Pack<double>;
  using HalfPack = Vector<float, D::kLanes>;
  if (!NG_LIKELY(all(is_finite(x) && is_finite(y)))) return power_by_lane(x, y);
  struct Halves {
    HalfPack half[2];
  };
  const Halves bases = bit_cast<Halves>(magnitude(x)), exponents = bit_cast<Halves>(y);
  Halves results;
  NG_UNROLL
  for (int i = 0; i < 2; ++i) {
    const D base = __builtin_convertvector(bases.half[i], Vector<double>);
    D t = D(__builtin_convertvector(exponents.half[i], Vector<double>)) *
          logarithm_of_normal<5>(base, D(0));
    t = select(magnitude(t) > D(200), with_sign(D(200), t), t);
    // The sum leaves the nearest whole number of doublings, plus the bias, in the low bits.
    const D rounder(0x1.8p52 + 1023), rounded = multiply_add(t, D(M_LOG2E), rounder);
    const D rest = multiply_add(rounder - rounded, D(M_LN2), t);
    const D doublings = (Vector<double>)((Vector<uint64_t>)rounded.bits() << 52);
    results.half[i] =
        __builtin_convertvector((polynomial<9>(rest, kExp) * doublings).raw, HalfPack);
  }
  P result = bit_cast<Vector<float>>(results);
  if (NG_LIKELY(all(x > P(0)))) return result;
  const P of_zero = select(y < P(0), P(kInfinity), keep_if(y == P(0), P(1))), half = y * P(0.5);
  const auto whole = round_down(y) == y, odd = whole && !(round_down(half) == half);
  result = select(x == P(0), of_zero, result);
  return select(x < P(0) && !whole, P(__builtin_nanf("")),
                select(odd, with_sign(result, x), result));
}

// asin(x) for |x| <= 1/2, and otherwise asin(sqrt((1 - |x|) / 2)), which is acos(|x|) / 2.
template <class T>
NG_INLINE Pack<T> reduced_arc_sine(Pack<T> x, PackMask<T> near_zero) {
  using P = Pack<T>;
  const P z = select(near_zero, x * x, multiply_add(magnitude(x), P(-0.5), P(0.5)));
  const P t = select(near_zero, x, square_root(z));
  const P tail = sizeof(T) == 4 ? polynomial<6>(z, kAsinSingle) : polynomial<13>(z, kAsinDouble);
  return multiply_add(t * z, tail, t);
}

// What pi / 2 loses when it is rounded to T.
template <class T>
constexpr T kHalfPiRest = sizeof(T) == 4 ? -4.371139e-8 : 6.123233995736766e-17;

template <class T>
NG_INLINE Pack<T> arc_sine(Pack<T> x) {
  using P = Pack<T>;
  const auto near_zero = magnitude(x) <= P(0.5);
  const P angle = reduced_arc_sine(x, near_zero);
  return with_sign(
      select(near_zero, angle, P(M_PI_2) + multiply_add(angle, P(-2), P(kHalfPiRest<T>))), x);
}

template <class T>
NG_INLINE Pack<T> arc_cosine(Pack<T> x) {
  using P = Pack<T>;
  const auto near_zero = magnitude(x) <= P(0.5);
  const P angle = reduced_arc_sine(x, near_zero);
  const P quarter_turns = select(near_zero, P(1), keep_if(x < P(0), P(2)));
  const P rest = select(near_zero, -angle, with_sign(angle + angle, x));
  return multiply_add(quarter_turns, P(M_PI_2),
                      multiply_add(quarter_turns, P(kHalfPiRest<T>), rest));
}

// The origin, and a NaN, give any value.
template <class T>
NG_INLINE Pack<T> arc_tangent(Pack<T> y, Pack<T> x) {
  using P = Pack<T>;
  const auto steep = magnitude(y) > magnitude(x), left = x < P(0);
  P low = select(steep, magnitude(x), magnitude(y)),
    high = select(steep, magnitude(y), magnitude(x));
  const auto extreme = high > P(0x1p120) || high < P(0x1p-120);
  if (!NG_LIKELY(!any(extreme))) {
    const P scale = select(extreme, select(high > P(1), P(0.25), P(0x1p30)), P(1));
    low = select(is_finite(high), low * scale, keep_if(!is_finite(low), P(1)));
    high = select(is_finite(high), high * scale, P(1));
  }
  // Past pi/8, measure from the diagonal. The angle is then `eighths` of a turn, plus a small one.
  const auto diagonal = low > high * P(0.41421356237309503);
  const P t = select(diagonal, low - high, low) / select(diagonal, low + high, high), z = t * t;
  const P tail = sizeof(T) == 4 ? polynomial<5>(z, kAtanSingle) : polynomial<11>(z, kAtanDouble);
  P rest = multiply_add(t * z, tail, t), eighths = keep_if(diagonal, P(1));
  rest = select(steep, -rest, rest), eighths = select(steep, P(2) - eighths, eighths);
  rest = select(left, -rest, rest), eighths = select(left, P(4) - eighths, eighths);
  return with_sign(
      multiply_add(eighths, P(M_PI_4), multiply_add(eighths, P(kHalfPiRest<T> / 2), rest)), y);
}

}  // namespace numguard::cpu::NG_ISA
