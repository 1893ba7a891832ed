// The finite scan, the largest magnitudes and the total norm. Each reads a list in one pass.
#pragma once

#include "core/lanes.h"
#include "core/loop.h"

namespace numguard {

// A number is NaN or inf exactly when `(bits & mask) == value`.
struct BitTest {
  uint64_t mask, value;
  int size;
  bool has_infinity;
  uint64_t reach = 1;  // a number is bad if it differs from `value` by less than this

  // Computed, since nvcc would keep a constant for each dtype in global memory.
  NG_INLINE static BitTest of(DType dtype) {
    const uint64_t mask = dtype == DType::kFloat64      ? 0x7ff0000000000000
                          : dtype == DType::kFloat32    ? 0x7f800000
                          : dtype == DType::kFloat16    ? 0x7c00
                          : dtype == DType::kBFloat16   ? 0x7f80
                          : dtype == DType::kFloat8E5M2 ? 0x7c
                          : dtype == DType::kFloat8E4M3 ? 0x7f
                                                        : 0xff;
    return {mask, dtype == DType::kFloat8NoNegativeZero ? 0x80 : mask, float_size(dtype),
            dtype <= DType::kFloat8E5M2};
  }

  NG_INLINE uint64_t sign() const { return uint64_t{1} << (8 * size - 1); }

  // A test of the same cost, which also fails every magnitude from these bits up.
  NG_INLINE BitTest from(uint64_t ceiling) const {
    return {sign() - 1, sign() - 1, size, has_infinity, sign() - ceiling};
  }

  NG_INLINE uint64_t load(const char* address) const {
    if (size == 4) return at<uint32_t>(address);
    if (size == 2) return at<uint16_t>(address);
    return size == 8 ? at<uint64_t>(address) : at<uint8_t>(address);
  }

  NG_INLINE bool fails(uint64_t bits) const { return ((bits & mask) ^ value) < reach; }
  NG_INLINE bool is_bad(const char* address) const { return fails(load(address)); }
};

// The same test on all the numbers in a 64-bit word, or in a vector of such words.
struct WordTest {
  uint64_t mask, value, reach, signs;

  NG_INLINE explicit WordTest(const BitTest& test) {
    const uint64_t ones = test.size == 8   ? 1
                          : test.size == 4 ? 0x100000001
                          : test.size == 2 ? 0x1000100010001
                                           : 0x101010101010101;
    mask = test.mask * ones, value = test.value * ones, signs = test.sign() * ones;
    reach = test.reach * ones;
  }

  // OR these together and AND with `signs`: the result is zero if, and only if, all is finite.
  template <class Word>
  NG_INLINE Word borrows(Word word) const {
    const Word difference = (word & mask) ^ value;
    return (difference - reach) & ~difference;
  }
};

// The first three are also the columns of a report row.
enum Kind { kNaN, kPositiveInfinity, kNegativeInfinity, kFinite };

struct Finding {
  int64_t place;
  int64_t count[kFinite];  // by Kind
  int64_t first;
};

// Operand 0 of the loop is the address, and operand 1 the row-major index.
struct ScanLoop : Loop<2> {
  int64_t repeats;  // how many elements of an expanded tensor each step stands for
};

// What an optimizer will do to a gradient, which sets how large its finite numbers may be.
// numguard/training/guard/huge.py is the reference.
struct GradientUse {
  bool squares, unscales;

  NG_INLINE bool has_ceiling() const { return squares || unscales; }

  // The bits of the least magnitude that overflows, which are at most those of infinity.
  NG_INLINE uint64_t ceiling(DType dtype, const float* loss_scale) const {
    const float scale = unscales ? *loss_scale : 1;
    uint64_t bits;
    if (dtype == DType::kFloat64) {
      bits = bit_cast<uint64_t>(0x1p512 * scale * (squares ? 1 : 0x1p512));
    } else if (dtype == DType::kFloat16) {
      bits = 0x6fe8;  // 8096, a thousandth of whose square overflows. It is never scaled.
    } else {
      bits = bit_cast<uint32_t>(0x1p64f * scale * (squares ? 1 : 0x1p64f));
      if (dtype == DType::kBFloat16) bits = (bits + 0xffff) >> 16;
    }
    return smaller(bits, BitTest::of(dtype).value);
  }
};

struct ScanTensor {
  char* data;
  int64_t count;  // of elements; a complex element has two parts
  int32_t place;  // in the caller's list
  int32_t loop;   // in the job's loops, or -1 if contiguous
  DType dtype;
  uint8_t parts;
  bool dense;  // fills one run of memory, in any order
  GradientUse use = {};

  NG_INLINE int item_size() const { return float_size(dtype) * parts; }
};

NG_INLINE Kind classify(const char* element, int parts, const BitTest& test) {
  Kind kind = kFinite;
  for (int part = 0; part < parts; ++part) {
    const uint64_t bits = test.load(element + part * test.size);
    if ((bits & test.mask) != test.value) continue;
    if (!test.has_infinity || (bits & ~test.sign()) != test.value) return kNaN;
    if (kind == kFinite) kind = bits & test.sign() ? kNegativeInfinity : kPositiveInfinity;
  }
  return kind;
}

NG_INLINE void overwrite(char* element, const ScanTensor& tensor, double fill) {
  store_number(element, tensor.dtype, fill);
  if (tensor.parts == 2) store_number(element + float_size(tensor.dtype), tensor.dtype, 0.0);
}

template <class T>
NG_INLINE T scaled(T value, double factor) {
  return narrow<T>(widen(value) * static_cast<Widened<T>>(factor));
}

struct TensorList {
  const ScanTensor* tensors;
  int64_t count;
  const ScanLoop* loops;

  // The tensors whose places lie from `begin` to `end`.
  TensorList part(int begin, int end) const {
    int64_t first = 0, last = count;
    while (first < last && tensors[first].place < begin) ++first;
    while (first < last && tensors[last - 1].place >= end) --last;
    return {tensors + first, last - first, loops};
  }
};

struct ScanEffects {
  double number = 1;   // multiply by this first
  const char* factor;  // or by what lies here, if it is set
  DType factor_dtype;
  bool only_scales;
  bool fills;
  double fill;
  bool* verdict;     // cleared at a fault
  float* found_inf;  // on a GPU, set to 1 at a fault
  int64_t* rows;     // on a GPU, for each place the count of each Kind and the first position
  bool* huge;        // on a CPU, set for each place that reaches the ceiling of its `use`
  const float* loss_scale;  // for that ceiling

  NG_INLINE double scale() const {
    return factor ? load_float<double>(factor, factor_dtype) : number;
  }
};

// A largest magnitude, as the bits of a double. They are ordered as the numbers are.
using SizeBits = unsigned long long;

// From the greatest bits without their sign. Of a double, the upper half is enough. NaN counts as
// infinite.
NG_INLINE SizeBits size_from(uint32_t bits, DType dtype) {
  const double size = dtype == DType::kFloat64   ? bit_cast<double>(uint64_t{bits} << 32)
                      : dtype == DType::kFloat32 ? bit_cast<float>(bits)
                      : dtype == DType::kFloat16 ? widen(Half{static_cast<uint16_t>(bits)})
                                                 : widen(BFloat16{static_cast<uint16_t>(bits)});
  return smaller(bit_cast<uint64_t>(size), BitTest::of(DType::kFloat64).value);
}

// A float8 tensor is not measured: its size is 0 unless it is bad.
NG_INLINE SizeBits size_of_float8(bool is_bad) {
  return is_bad ? BitTest::of(DType::kFloat64).value : 0;
}

enum class Order { kOne, kTwo, kMax };

// A sum of powers, beside the same sum of shrunken values for when float64 itself overflows.
struct NormSum {
  static constexpr double kShrink = 0x1p-600;
  double plain, shrunk;

  template <class V>
  NG_INLINE static V join(Order order, V a, V b) {
    return order == Order::kMax ? select(a > b || !(a == a), a, b) : a + b;
  }

  template <class V>
  NG_INLINE static V term(Order order, V x) {
    return order == Order::kTwo ? x * x : magnitude(x);
  }

  // `sum(scale)` joins the terms of one piece, each value multiplied by `scale`.
  template <class Sum>
  NG_INLINE void add_piece(Order order, Sum&& sum) {
    const double piece = sum(1.0);
    const double shrink_again = order == Order::kTwo ? kShrink : 1;
    add(order, {piece, is_finite(piece) ? piece * kShrink * shrink_again : sum(kShrink)});
  }

  NG_INLINE void add(Order order, NormSum other) {
    plain = join(order, plain, other.plain);
    shrunk = join(order, shrunk, other.shrunk);
  }

  NG_INLINE bool has_overflowed() const { return !is_finite(plain) && is_finite(shrunk); }

  // The norm, which is shrunk if the sum has overflowed.
  NG_INLINE double root(Order order) const {
    const double sum = has_overflowed() ? shrunk : plain;
    return order == Order::kTwo ? square_root(sum) : sum;
  }

  NG_INLINE double norm(Order order) const {
    if (!has_overflowed()) return root(order);
    return smaller(root(order) / kShrink, range_of<double>(DType::kFloat64).largest);
  }
};

// What follows the total norm of some gradients.
struct Clipping {
  double max_norm;
  char* norm;  // where the result goes, saturated
  DType dtype;

  // Stores the norm, and returns what the gradients are to be multiplied by.
  NG_INLINE double finish(const NormSum& sum, Order order) const {
    const double total = sum.norm(order);
    const bool finite = is_finite(total);
    store_number(norm, dtype, finite ? smaller(total, range_of<double>(dtype).largest) : total);
    if (sum.has_overflowed()) return smaller(max_norm / sum.root(order) * NormSum::kShrink, 1.0);
    return finite ? smaller(max_norm / (total + 1e-6), 1.0) : 1;  // torch's own epsilon
  }
};

}  // namespace numguard
