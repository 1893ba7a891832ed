// What the kernels of rows share. A row belongs to a group of threads, from one to a whole block.
#pragma once

#include "core/rules.h"
#include "cuda/block.h"

namespace numguard {

// A GPU divides in a dozen instructions, and in a hundred if the dividend is 0. This is the last
// step of its division, with one reciprocal for the whole row. The quotient must be finite.
template <int N>
struct RowDivisor<cuda::Lanes<float, N>> {
  using V = cuda::Lanes<float, N>;
  V inverse, by;

  NG_DEVICE explicit RowDivisor(V by) : inverse(V(1) / by), by(keep_if(is_finite(by), by)) {}
  NG_DEVICE V divide(V x) const {
    const V rough = x * inverse;
    NG_EACH_LANE(
        V, fmaf(-fmaf(rough.lane[i], by.lane[i], -x.lane[i]), inverse.lane[i], rough.lane[i]));
  }
};

}  // namespace numguard

namespace numguard::cuda {

constexpr int kThreadBits = 8;
static_assert(kThreads == 1 << kThreadBits);

template <class Rule>
constexpr bool kIsOtherNorm = std::is_same_v<Rule, OtherNorm<Rule::kBackward>>;

// Whether a rule always gives one number for a row, and so is given one gradient.
template <class Rule>
constexpr bool kReduces =
    !std::is_same_v<Rule, Softmax<Rule::kBackward>> &&
    !std::is_same_v<Rule, EuclideanNorm<true, Rule::kBackward>> && !kIsOtherNorm<Rule>;

// For a result of type T. A 16-bit one cannot show the error of the hardware's own.
template <class T, class C, int N>
NG_DEVICE Lanes<C, N> exponential_for(Lanes<C, N> x) {
  using V = Lanes<C, N>;
  NG_EACH_LANE(V, sizeof(T) == 2 ? rough_exponential(x.lane[i]) : exponential(x.lane[i]));
}

// Where a row begins in each operand.
struct RowStarts {
  char* of[kRowOperands];

  NG_DEVICE explicit RowStarts(const RowJob& job) {
    NG_UNROLL
    for (int k = 0; k < kRowOperands; ++k) of[k] = job.data[k];
  }

  NG_DEVICE void advance(const RowJob& job, int dim, int64_t steps) {
    NG_UNROLL
    for (int k = 0; k < kRowOperands; ++k) of[k] += steps * job.rows.stride[dim][k];
  }

  // By `n` steps of the loop over the dimensions from `dim` outwards.
  NG_DEVICE void advance_from(const RowJob& job, int dim, int64_t n) {
    const int last = job.rows.ndim - 1;
    NG_NO_UNROLL
    for (; dim < last; ++dim) {
      const int64_t outer = job.rows.extent[dim].quotient(n);
      advance(job, dim, n - outer * job.rows.extent[dim].size), n = outer;
    }
    advance(job, last, n);
  }
};

struct Maximum {
  template <class C>
  NG_DEVICE C operator()(C a, C b) const {
    return maximum(a, b);
  }
};

// What every `Row` of core/rows.h does alike on a GPU, given its `join_all(neutral, term, join)`.
template <class Row, class T>
struct JoinedRow {
  template <class Term>
  NG_DEVICE auto sum(Term&& term) {
    return static_cast<Row*>(this)->join_all(0, term, Plus{});
  }

  template <class Term>
  NG_DEVICE auto largest(Term&& term) {
    return static_cast<Row*>(this)->join_all(Widened<T>(-kInfinity), term, Maximum{});
  }

  // The compiler keeps the results, where the row is in registers.
  template <class Function>
  NG_DEVICE static Function memo(Function function) {
    return function;
  }

  template <class V>
  NG_DEVICE static V exponential(V x) {
    return exponential_for<T>(x);
  }
};

template <class C, int N, class Join>
NG_DEVICE Lanes<C, N> join_each(Lanes<C, N> a, Lanes<C, N> b, Join join) {
  using V = Lanes<C, N>;
  NG_EACH_LANE(V, join(a.lane[i], b.lane[i]));
}

template <class V>
NG_DEVICE V* place_for_each_thread() {
  __shared__ V by_thread[kThreads];
  return by_thread;
}

// Joins the values of the threads whose indices differ from this one's only in `bits`.
template <class V, class Join>
NG_DEVICE V join_warps(V value, int bits, Join join) {
  V* const by_thread = place_for_each_thread<V>();
  by_thread[thread_index()] = value;
  barrier();  // every thread has written
  const V* other = by_thread + (thread_index() & ~bits);
  const V* const last = other + bits;
  value = *other;
  NG_NO_UNROLL
  do value = join_each(value, *(other += bits & -bits), join);
  while (other != last);
  barrier();  // every thread has read, so the next join may write
  return value;
}

// Some bits of a thread's index number it within its group, and the others number the group.
struct Group {
  int width_bits, member_shift, number_shift, member_bits;

  // With `across`, neighbouring threads take neighbouring rows.
  static Group of(int width_bits, bool across) {
    const int shift = across ? kThreadBits - width_bits : 0;
    return {width_bits, shift, across ? 0 : width_bits, ((1 << width_bits) - 1) << shift};
  }

  NG_INLINE int count() const { return kThreads >> width_bits; }  // in a block
  NG_DEVICE int member() const { return (thread_index() & member_bits) >> member_shift; }
  NG_DEVICE int number() const { return (thread_index() & ~member_bits) >> number_shift; }
  // How many of so many things are this member's, if they are dealt out in turn.
  NG_DEVICE int share_of(int things) const {
    return (things - member() + (1 << width_bits) - 1) >> width_bits;
  }
  // The row of this group, in a block that has one for each.
  NG_DEVICE int64_t row_in(unsigned block) const {
    return uint64_t{block} * static_cast<unsigned>(count()) + static_cast<unsigned>(number());
  }
  NG_DEVICE bool spans_warps() const { return member_bits >= kWarp; }

  // Every thread of the block must call these two.
  template <class C, int N, class Join>
  NG_DEVICE Lanes<C, N> join(Lanes<C, N> value, Join join) const {
    if (!member_bits) return value;
    NG_NO_UNROLL
    for (int bit = 1 << member_shift; bit & member_bits & (kWarp - 1); bit *= 2) {
      NG_UNROLL
      for (C& own : value.lane) own = join(own, exchange_in_warp(own, bit));
    }
    return spans_warps() ? join_warps(value, member_bits & -kWarp, join) : value;
  }
  NG_DEVICE bool all(bool flag) const {
    return spans_warps() ? !barrier_any(!flag) : all_in_warp(flag);
  }
};

// The least number of bits that can count so far.
inline int bits_for(int64_t count) { return static_cast<int>(Extent::of(count).shift); }

// Then neighbouring threads should take neighbouring rows.
inline bool rows_lie_across(const RowJob& job) {
  return job.rows.stride[0][kRowIn] == float_size(job.dtype) && job.length > 1;
}

// Whether each row is one run of memory that begins with a packet, or, if `shifted`, at the same
// place within a packet in every operand.
inline bool rows_are_packets(const RowJob& job, bool shifted) {
  const int size = float_size(job.dtype);
  int64_t low_bits = 0;
  for (int k = 0; k < kRowMask; ++k) {
    if (k != kRowIn && job.step[k] == 0) continue;
    if (job.step[k] != size) return false;
    const auto note = [&](int64_t own, int64_t input) { low_bits |= own - (shifted ? input : 0); };
    note(reinterpret_cast<intptr_t>(job.data[k]), reinterpret_cast<intptr_t>(job.data[kRowIn]));
    for (int dim = 0; dim < job.rows.ndim; ++dim)
      note(job.rows.stride[dim][k], job.rows.stride[dim][kRowIn]);
  }
  return low_bits % 16 == 0;
}

}  // namespace numguard::cuda
