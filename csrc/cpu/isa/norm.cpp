#include "cpu/isa/access.h"
#include "cpu/isa/loops.h"

namespace numguard::cpu::NG_ISA {
namespace {

// Sums restart this often, so that rounding does not build up along a long row.
constexpr int64_t kSumBlock = 128;
constexpr int kChains = 4;  // independent sums, to hide the latency of an addition

// With `kAcross`, each lane is a row of its own. Otherwise the lanes run along one row.
template <class C, bool kAcross>
struct Row {
  using V = Pack<C>;
  static constexpr int kLanes = V::kLanes, kAdvance = kAcross ? 1 : kLanes;
  const NormJob& job;
  char* start[kNormOperands];
  int64_t rows;

  NG_INLINE int64_t lane_stride(int k) const {
    return kAcross ? job.rows.stride[0][k] : job.step[k];
  }
  NG_INLINE int64_t lanes_at(int64_t i) const {
    return kAcross ? rows : smaller<int64_t>(kLanes, job.length - i);
  }

  template <class Term>
  NG_INLINE V visit(int64_t i, Term&& term) const {
    const auto load = [&](int k) NG_LAMBDA {
      return load_lanes<C>(start[k] + i * job.step[k], job.dtype, lane_stride(k), lanes_at(i));
    };
    return term(load(kNormIn), job.backward ? load(kNormIncoming) : V(0));
  }

  // Whether the row is contiguous, and so is its gradient unless that is one number.
  NG_INLINE bool is_packed(int64_t size) const {
    return job.step[kNormIn] == size &&
           (job.step[kNormIncoming] == size || job.step[kNormIncoming] == 0);
  }

  template <class T, class Term>
  NG_INLINE V visit_packed(T, int64_t i, Term&& term) const {
    const char* const incoming = start[kNormIncoming];
    const V g = !job.backward             ? V(0)
                : job.step[kNormIncoming] ? load_pack<T>(incoming + i * sizeof(T))
                                          : V(widen(at<T>(incoming)));
    return term(load_pack<T>(start[kNormIn] + i * sizeof(T)), g);
  }

  template <class Term>
  NG_INLINE V sum(Term&& term) const {
    V total(0), lost(0);
    for (int64_t begin = 0; begin < job.length; begin += kSumBlock * kAdvance) {
      V block(0);
      const int64_t end = smaller(job.length, begin + kSumBlock * kAdvance);
      int64_t i = begin;
      if constexpr (!kAcross) {
        with_storage<C>(job.dtype, [&](auto stored) NG_LAMBDA {
          if (!is_packed(sizeof stored)) return;
          V chains[kChains] = {};
          for (; i + kChains * kLanes <= end; i += kChains * kLanes) {
            NG_UNROLL
            for (int k = 0; k < kChains; ++k)
              chains[k] = chains[k] + visit_packed(stored, i + k * kLanes, term);
          }
          block = (chains[0] + chains[1]) + (chains[2] + chains[3]);
        });
      }
      for (; i < end; i += kAdvance) {
        const V value = visit(i, term);
        block = block +
                (kAcross || i + kLanes <= end ? value : keep_if(V::Mask::first(end - i), value));
      }
      const V before = total;
      total = total + block;
      if (begin > 0) lost = lost + keep_if(is_finite(total), block - (total - before));
    }
    return kAcross ? total + lost : V(static_cast<C>((total + lost).total()));
  }

  template <class Value>
  NG_INLINE void write(Tally& tally, Value&& value) const {
    int64_t i = 0;
    if constexpr (!kAcross) {
      tally.use_lanes(kLanes);
      with_storage<C>(job.dtype, [&](auto stored) NG_LAMBDA {
        if (!is_packed(sizeof stored) || job.step[kNormOut] != sizeof stored) return;
        for (; i + kLanes <= job.length; i += kLanes) {
          store_pack<decltype(stored)>(start[kNormOut] + i * sizeof stored,
                                       visit_packed(stored, i, value));
        }
      });
    }
    for (; i < job.length; i += kAdvance) {
      tally.use_lanes(lanes_at(i));
      char* const to = start[kNormOut] + i * job.step[kNormOut];
      store_lanes(visit(i, value), to, job.dtype, lane_stride(kNormOut), lanes_at(i));
    }
  }

  NG_INLINE Mask<V> first_lane(Mask<V> mask) const { return mask && V::Mask::first(rows); }
};

template <class C, bool kAcross>
void run(const NormJob& shared, Span span, Counts& counts) {
  const NormJob job = shared;  // a copy that the stores cannot alias
  constexpr int64_t kRows = kAcross ? Pack<C>::kLanes : 1;
  const int64_t* const stride = job.rows.stride[0];
  Tally tally;
  job.rows.for_each_run(
      span.begin, span.end, [&](const int64_t* offset, int64_t, int64_t length) NG_LAMBDA {
        for (int64_t i = 0; i < length; i += kRows) {
          Row<C, kAcross> row{job, {}, smaller(kRows, length - i)};
          for (int k = 0; k < kNormOperands; ++k)
            row.start[k] = job.data[k] + offset[k] + i * stride[k];
          PackMask<C> genuine;
          tally.use_lanes(row.rows);
          const Pack<C> norm = apply_norm<Pack<C>>(job, row, genuine, tally);
          if (!job.normalize && !job.backward)
            store_lanes(norm, row.start[kNormOut], job.dtype, stride[kNormOut], row.rows);
          if (job.data[kNormMask])
            store_mask(genuine, row.start[kNormMask], stride[kNormMask], row.rows);
        }
      });
  tally.add_to(counts);
}

template <class C>
void run(const NormJob& job, Span span, Counts& counts) {
  const int size = float_size(job.dtype);
  const bool rows_are_adjacent = job.rows.stride[0][kNormIn] == size && job.step[kNormIn] != size;
  const bool across = job.length < Pack<C>::kLanes ||
                      (rows_are_adjacent && job.rows.extent[0].size >= Pack<C>::kLanes);
  across ? run<C, true>(job, span, counts) : run<C, false>(job, span, counts);
}

}  // namespace

void norm(const NormJob& job, Span span, Counts& counts) {
  job.dtype == DType::kFloat64 ? run<double>(job, span, counts) : run<float>(job, span, counts);
}

}  // namespace numguard::cpu::NG_ISA
