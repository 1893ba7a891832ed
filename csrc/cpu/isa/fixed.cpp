// One loop serves every rule of a fixed width. A lane is a row.
#include "core/rules.h"
#include "cpu/isa/interleave.h"
#include "cpu/isa/loops.h"
#include "cpu/isa/math.h"

namespace numguard::cpu::NG_ISA {
namespace {

// One operand of a job, along a run of rows.
template <class C>
struct Cursor {
  using V = Pack<C>;
  char* data;
  const int64_t* within;
  int64_t stride;
  DType dtype;
  bool dense;

  NG_INLINE Cursor(const FixedJob& job, int k, int width)
      : within(job.within[k]),
        stride(job.rows.stride[0][k]),
        dtype(job.dtype),
        dense(job.is_dense(k, width)) {}

  __attribute__((noinline)) void gather(int width, int64_t lanes, Vector<C>* to) const {
    for (int i = 0; i < width; ++i)
      to[i] = load_place<C>(data + within[i], dtype, stride, lanes).raw;
  }

  __attribute__((noinline)) void scatter(int width, int64_t lanes, const Vector<C>* from) const {
    for (int i = 0; i < width; ++i) store_lanes(V(from[i]), data + within[i], dtype, stride, lanes);
  }

  // The slow ways go through an array of their own, so that the rule's numbers stay in registers.
  template <int kWidth>
  NG_INLINE void read(int64_t lanes, V* places) {
    if (NG_LIKELY(dense && lanes == V::kLanes)) {
      load_rows<kWidth>(data, dtype, places);
    } else {
      Vector<C> staged[kWidth];
      gather(kWidth, lanes, staged);
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i) places[i] = staged[i];
    }
    data += lanes * stride;
  }

  template <int kWidth>
  NG_INLINE void write(int64_t lanes, const V* places) {
    if (NG_LIKELY(dense && lanes == V::kLanes)) {
      store_rows<kWidth>(places, data, dtype);
    } else {
      Vector<C> staged[kWidth];
      NG_UNROLL
      for (int i = 0; i < kWidth; ++i) staged[i] = places[i].raw;
      scatter(kWidth, lanes, staged);
    }
    data += lanes * stride;
  }
};

// Calls `body()`. For rotation matrices the compiler gets a second copy of it, from which it can
// drop the search for the nearest rotation, and with that the moves that join the two ways.
template <class Rule, class V, class Body>
NG_INLINE void specialised(const V* x, Body&& body) {
  if constexpr (Rule::kIn.dims == 2 && !std::is_same_v<Rule, Procrustes>) {
    if (NG_LIKELY(all(is_rotation(x)) && all(is_rotation(x + 9 * (Rule::kInputs - 1)))))
      return body();
  }
  body();
}

template <class C, class Rule, bool kBackward>
void run(const FixedJob& job, Span span, Counts& counts) {
  using V = Pack<C>;
  constexpr int kIn = Rule::kIn.count(), kOut = Rule::kOut.count();
  const FixedOptions<C> options(job);
  Cursor<C> at[] = {{job, kFirstOut, kBackward ? kIn : kOut},
                    {job, kSecondOut, kIn},
                    {job, kFirstIn, kIn},
                    {job, kSecondIn, kIn},
                    {job, kIncoming, kOut}};
  const bool wanted[] = {job.data[kFirstOut] != nullptr, job.data[kSecondOut] != nullptr};
  Tally tally;
  job.rows.for_each_run(
      span.begin, span.end, [&](const int64_t* offset, int64_t first, int64_t length) NG_LAMBDA {
        for (int k = 0; k < kElementwiseOperands; ++k) at[k].data = job.data[k] + offset[k];
        for (int64_t row = 0; row < length; row += V::kLanes) {
          const int64_t lanes = smaller<int64_t>(V::kLanes, length - row);
          tally.use_lanes(lanes), tally.position = first + row;
          V x[Rule::kInputs * kIn], y[kOut];
          NG_UNROLL
          for (int k = 0; k < Rule::kInputs; ++k)
            at[kFirstIn + k].template read<kIn>(lanes, x + k * kIn);
          if constexpr (kBackward) {
            V by[Rule::kInputs * kIn];
            at[kIncoming].template read<kOut>(lanes, y);
            specialised<Rule>(x, [&]() NG_LAMBDA { Rule::backward(y, x, by, options, tally); });
            NG_UNROLL
            for (int k = 0; k < Rule::kInputs; ++k) {
              if (wanted[k]) at[k].template write<kIn>(lanes, by + k * kIn);
            }
          } else {
            Mask<V> genuine;
            specialised<Rule>(x,
                              [&]() NG_LAMBDA { genuine = Rule::forward(x, y, options, tally); });
            at[kFirstOut].template write<kOut>(lanes, y);
            const Cursor<C>& mask = at[kSecondOut];
            if (wanted[1]) store_mask(genuine, mask.data + row * mask.stride, mask.stride, lanes);
          }
        }
      });
  counts.join(tally.counts);
}

}  // namespace

void fixed(const FixedJob& job, Span span, Counts& counts) {
  FixedRules::for_each([&](auto rule, int place) {
    using Rule = decltype(rule);
    if (place != job.rule) return;
    const auto single = job.backward ? run<float, Rule, true> : run<float, Rule, false>;
    const auto wide = job.backward ? run<double, Rule, true> : run<double, Rule, false>;
    (job.dtype == DType::kFloat64 ? wide : single)(job, span, counts);
  });
}

}  // namespace numguard::cpu::NG_ISA
