// One loop serves every row rule. It reads packs from a buffer in L1, or from where they lie if
// they are contiguous in the type of the arithmetic. A row that fits the buffer is fetched once.
#include "core/rules.h"
#include "cpu/isa/access.h"
#include "cpu/isa/interleave.h"
#include "cpu/isa/loops.h"
#include "cpu/isa/math.h"

namespace numguard::cpu::NG_ISA {
namespace {

constexpr int64_t kChunk = 16384 / kBytes;  // packs
constexpr int kChains = 4;                  // independent sums, to hide the latency of an addition
constexpr int kStripBytes = 512;

// Moves chunks of a row between its tensors and packs. With `across`, each lane is a row of its
// own. Otherwise the lanes run along one row.
template <class C>
struct Chunks {
  using V = Pack<C>;
  static constexpr int kLanes = V::kLanes;
  static constexpr DType kOwnType = sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32;
  const RowJob& job;
  const bool across;
  const int64_t packs, size = float_size(job.dtype);
  char* start[kRowOperands];
  int64_t rows;
  // The padding keeps the buffers from lying a multiple of 4 KB apart, which confuses the CPU.
  Vector<C> buffer[kRowOperands][kChunk + 5];

  Chunks(const RowJob& job, bool across)
      : job(job), across(across), packs(across ? job.length : ceil_div(job.length, kLanes)) {}

  NG_INLINE char* address(int k, int64_t pack) const {
    return start[k] + pack * (across ? 1 : kLanes) * job.step[k];
  }
  NG_INLINE int64_t numbers(int64_t begin, int64_t count) const {
    return smaller(count * kLanes, job.length - begin * kLanes);
  }
  NG_INLINE bool lies_in_packs(int k, int64_t begin, int64_t count) const {
    return !across && job.dtype == kOwnType && job.step[k] == size &&
           numbers(begin, count) == count * kLanes;
  }
  NG_INLINE bool are_triples(int k) const {
    return job.length == 3 && rows == kLanes && job.step[k] == size &&
           job.rows.stride[0][k] == 3 * size;
  }
  NG_INLINE char* own(int k) { return reinterpret_cast<char*>(buffer[k]); }

  NG_INLINE const char* fetch(int k, int64_t begin, int64_t count, C padding) {
    if (lies_in_packs(k, begin, count)) return address(k, begin);
    return copy_in(k, begin, count, padding), own(k);
  }

  __attribute__((noinline)) void copy_in(int k, int64_t begin, int64_t count, C padding) {
    const char* const from = address(k, begin);
    if (!across) {
      buffer[k][count - 1] = V(padding).raw;
      return read_run(from, job.dtype, job.step[k], numbers(begin, count), &at<C>(own(k)));
    }
    const auto load = [&](const char* where, int64_t stride)
                          NG_LAMBDA { return load_lanes<C>(where, job.dtype, stride, rows); };
    if (are_triples(k)) {
      V places[3];
      load_rows<3>(from, job.dtype, places);
      for (int i = 0; i < 3; ++i) buffer[k][i] = places[i].raw;
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      prefetch(from + i * job.step[k], 128);
      buffer[k][i] = load(from + i * job.step[k], job.rows.stride[0][k]).raw;
    }
  }

  // The user's mask, as numbers. Padding is not chosen.
  __attribute__((noinline)) const char* fetch_chosen(int64_t begin, int64_t count) {
    const int64_t step = job.step[kRowChosen], stride = job.rows.stride[0][kRowChosen];
    const char* const __restrict from = address(kRowChosen, begin);
    C* const __restrict to = &at<C>(own(kRowChosen));
    const auto widen_run = [](const char* __restrict bytes, int64_t gap, int64_t length,
                              C* __restrict into) NG_LAMBDA {
      for (int64_t i = 0; i < length; ++i) into[i] = smaller<int>(uint8_t(bytes[i * gap]), 1);
    };
    // Each call has constants, for which the compiler makes vector code.
    if (!across) {
      const int64_t length = numbers(begin, count);
      buffer[kRowChosen][count - 1] = V(0).raw;
      step == 1 ? widen_run(from, 1, length, to) : widen_run(from, step, length, to);
    }
    for (int64_t i = 0; across && i < count; ++i) {
      if (rows < kLanes) {
        buffer[kRowChosen][i] = V(1).raw;
        widen_run(from + i * step, stride, rows, to + i * kLanes);
      } else if (stride == 1) {
        widen_run(from + i * step, 1, kLanes, to + i * kLanes);
      } else {
        widen_run(from + i * step, stride, kLanes, to + i * kLanes);
      }
    }
    return own(kRowChosen);
  }

  __attribute__((noinline)) void copy_out(int64_t begin, int64_t count) {
    char* const to = address(kRowOut, begin);
    const Vector<C>* const from = buffer[kRowOut];
    const int64_t step = job.step[kRowOut];
    if (!across) return write_run(&at<C>(own(kRowOut)), numbers(begin, count), to, job.dtype, step);
    if (are_triples(kRowOut)) {
      const V places[] = {from[0], from[1], from[2]};
      return store_rows<3>(places, to, job.dtype);
    }
    for (int64_t i = 0; i < count; ++i)
      store_lanes(V(from[i]), to + i * step, job.dtype, job.rows.stride[0][kRowOut], rows);
  }
};

// Several packs of adjacent rows, as the pixels of an image are, which move in and out together.
// One pack alone would take a single cache line from each channel, and those often share a cache
// set. A column is one pack's rows, and a rule writes once, so its results replace its values.
template <class C>
struct Strip {
  using V = Pack<C>;
  static constexpr int kLanes = V::kLanes;
  const RowJob& job;
  Vector<C>* const room;
  const int64_t length = job.length, pack_bytes = kLanes * float_size(job.dtype);
  int most_columns = 0, columns = 0, column = 0;
  char* start[kRowOperands] = {};
  int64_t prefetched = 0;

  // It takes the place of the buffers up to that of the result.
  explicit Strip(Chunks<C>& chunks) : job(chunks.job), room(chunks.buffer[0]) {
    const int64_t* const stride = job.rows.stride[0];
    const int64_t fitting = (kRowOut + 1) * kChunk / ((length + 1) << job.backward);
    if (chunks.across && length <= kChunk && stride[kRowIn] == chunks.size &&
        stride[kRowOut] == chunks.size)
      most_columns = smaller<int64_t>(fitting, kStripBytes / kBytes);
  }

  NG_INLINE Vector<C>* held(int k, int which) const {
    return room + (k * columns + which) * (length + 1);
  }
  NG_INLINE char* in_hand(int k) const { return reinterpret_cast<char*>(held(k, column)); }

  __attribute__((noinline)) void copy_in(char* const* first, int64_t rows) {
    columns = smaller<int64_t>(most_columns, rows / kLanes), prefetched = 0;
    memcpy(start, first, sizeof start);
    for (int k = kRowIn; k <= (job.backward ? kRowIncoming : kRowIn); ++k) {
      const int64_t stride = job.rows.stride[0][k];
      move(k, held(k, 0),
           [stride](auto stored, DType dtype, char* from, Vector<C>& pack) NG_LAMBDA {
             pack = (stride == sizeof stored ? load_pack<decltype(stored)>(from)
                                             : gather_lanes<C>(from, dtype, stride, kLanes))
                        .raw;
           });
    }
  }

  __attribute__((noinline)) void copy_out() {
    move(kRowOut, room, [](auto stored, DType, char* to, Vector<C>& pack) NG_LAMBDA {
      store_pack<decltype(stored)>(to, pack);
    });
    columns = column = 0;
  }

  template <class Move>
  NG_INLINE void move(int k, Vector<C>* packs, Move&& one) const {
    const int64_t count = length, step = job.step[k], gap = kLanes * job.rows.stride[0][k],
                  width = columns;
    const DType dtype = job.dtype;
    char* const first = start[k];
    with_storage<C>(dtype, [&](auto stored) NG_LAMBDA {
      for (int64_t i = 0; i < count; ++i) {
        for (int j = 0; j < width; ++j)
          one(stored, dtype, first + i * step + j * gap, packs[j * (count + 1) + i]);
      }
    });
  }

  // While there is arithmetic to do: one more element of this strip's result, and of the next
  // strip.
  NG_INLINE void prefetch_element() {
    const int64_t bytes = columns * pack_bytes, i = prefetched++;
    for (int64_t line = 0; i < length && line < bytes; line += 64) {
      prefetch(start[kRowOut] + i * job.step[kRowOut], line);
      prefetch(start[kRowIn] + i * job.step[kRowIn], bytes + line);
      if (job.backward) prefetch(start[kRowIncoming] + i * job.step[kRowIncoming], bytes + line);
    }
  }
};

template <class C, class Rule>
struct Row {
  using V = Pack<C>;
  Chunks<C>& chunks;
  Strip<C>& strip;
  Tally& tally;
  const bool in_strip;
  const int64_t packs = chunks.packs;
  const bool is_held = packs <= kChunk;
  const char *values = nullptr, *gradients = nullptr, *chosen = nullptr;
  int64_t cursor = 0;  // the pack in hand, within its chunk

  NG_INLINE Row(Chunks<C>& chunks, Strip<C>& strip, Tally& tally, bool in_strip)
      : chunks(chunks), strip(strip), tally(tally), in_strip(in_strip) {
    if (!NG_LIKELY(!in_strip)) {
      values = strip.in_hand(kRowIn), gradients = strip.in_hand(kRowIncoming);
    } else if (is_held) {
      fetch(0, packs);
    }
  }

  NG_INLINE void fetch(int64_t begin, int64_t count) {
    values = chunks.fetch(kRowIn, begin, count, C(Rule::kPadding));
    if (kChoosy<Rule>) {
      if (chunks.job.data[kRowChosen]) chosen = chunks.fetch_chosen(begin, count);
    } else if (Rule::kBackward) {
      gradients = chunks.fetch(kRowIncoming, begin, count, 0);
    }
  }

  template <class Body>
  NG_INLINE void for_each_chunk(Body&& body) {
    for (int64_t begin = 0; begin < packs; begin += kChunk) {
      const int64_t count = smaller(kChunk, packs - begin);
      if (!is_held) fetch(begin, count);
      body(begin, count);
    }
  }

  template <class Term>
  NG_INLINE V visit(int64_t i, Term&& term) {
    cursor = i;
    if (kChoosy<Rule>)
      return term(load_pack<C>(values + i * kBytes),
                  chosen ? load_pack<C>(chosen + i * kBytes) : V(1));
    return term(load_pack<C>(values + i * kBytes),
                Rule::kBackward ? load_pack<C>(gradients + i * kBytes) : V(0));
  }

  template <class Term, class Join>
  NG_INLINE V join_chunk(int64_t count, V neutral, Term&& term, Join&& join) {
    V chains[kChains] = {neutral, neutral, neutral, neutral};
    // The chains take turns, which needs the term's code only once.
    for (int64_t i = 0; i < count; ++i) {
      const V joined = join(chains[0], visit(i, term));
      chains[0] = chains[1], chains[1] = chains[2], chains[2] = chains[3], chains[3] = joined;
    }
    return join(join(chains[0], chains[1]), join(chains[2], chains[3]));
  }

  template <class Term>
  NG_INLINE V sum(Term&& term) {
    const auto plus = [](V a, V b) NG_LAMBDA { return a + b; };
    V total(0), lost(0);  // so that rounding does not build up along a long row
    for_each_chunk([&](int64_t begin, int64_t count) NG_LAMBDA {
      const bool pads = Rule::kSkipsPadding && !chunks.across && begin + count == packs;
      V chunk = join_chunk(count - pads, V(0), term, plus);
      if (pads)
        chunk =
            chunk + keep_if(V::Mask::first(chunks.numbers(packs - 1, 1)), visit(count - 1, term));
      const V before = total;
      total = total + chunk;
      if (begin > 0) lost = lost + keep_if(is_finite(total), chunk - (total - before));
    });
    total = chunks.across ? total + lost : join_lanes(total + lost, plus);
    const RowTeam* const team = kChoosy<Rule> ? chunks.job.team : nullptr;
    return team ? V(C(team->add_up(*team, total.raw[0]))) : total;
  }

  template <class Term>
  NG_INLINE V largest(Term&& term) {
    const auto join = [](V a, V b) NG_LAMBDA { return maximum(a, b); };
    V peak(C(-kInfinity));
    for_each_chunk([&](int64_t, int64_t count)
                       NG_LAMBDA { peak = join_chunk(count, peak, term, join); });
    return chunks.across ? peak : join_lanes(peak, join);
  }

  NG_INLINE V first(int k = kRowIn) const {
    const RowJob& job = chunks.job;
    const int64_t stride = chunks.across ? job.rows.stride[0][k] : 0;
    return load_place<C>(chunks.start[k], job.dtype, stride, chunks.rows);
  }
  NG_INLINE V incoming() const { return first(kRowIncoming); }

  template <class Function>
  NG_INLINE auto memo(Function function) {
    Vector<C>* const kept = chunks.buffer[kRowMask];
    for (int64_t i = 0; is_held && i < packs; ++i) {
      // While there is arithmetic to do: the next row, and what the later passes will touch.
      prefetch(values + i * kBytes, packs * kBytes);
      if (Rule::kBackward) prefetch(gradients + i * kBytes, packs * kBytes);
      if (!chunks.across) prefetch(chunks.address(kRowOut, i), packs * kBytes);
      kept[i] = function(load_pack<C>(values + i * kBytes)).raw;
    }
    return [this, kept, function](V x)
               NG_LAMBDA { return NG_LIKELY(is_held) ? V(kept[cursor]) : function(x); };
  }

  template <class Value>
  NG_INLINE void write(Value&& value) {
    const unsigned rows = tally.live;
    for_each_chunk([&](int64_t begin, int64_t count) NG_LAMBDA {
      const bool direct = in_strip || chunks.lies_in_packs(kRowOut, begin, count);
      char* const to = in_strip ? strip.in_hand(kRowIn)
                       : direct ? chunks.address(kRowOut, begin)
                                : chunks.own(kRowOut);
      for (int64_t i = 0; i < count;) {
        int64_t end = count;
        if (!NG_LIKELY(!in_strip))
          strip.prefetch_element(), end = smaller(count, i + strip.columns);
        for (; i < end; ++i) {
          if (Rule::kBackward && !chunks.across && (i == 0 || i == count - 1))
            tally.use_lanes(chunks.numbers(begin + i, 1));
          store_pack<C>(to + i * kBytes, visit(i, value));
        }
      }
      if (!direct) chunks.copy_out(begin, count);
    });
    tally.live = rows;
  }

  NG_INLINE static bool all(Mask<V> mask) { return !any(!mask); }
  NG_INLINE static V exponential(V x) { return decay(x); }
};

template <class C, class Rule>
void run(const RowJob& shared, Span span, Counts& counts) {
  using V = Pack<C>;
  const RowJob job = shared;  // a copy that the stores cannot alias
  const RowOptions<C> options(job);
  const int64_t* const stride = job.rows.stride[0];
  const int size = float_size(job.dtype);
  const bool rows_are_adjacent = stride[kRowIn] == size && job.step[kRowIn] != size;
  Chunks<C> chunks(
      job, job.length < V::kLanes || (rows_are_adjacent && job.rows.extent[0].size >= V::kLanes));
  Strip<C> strip(chunks);
  const bool uses_strips = !kChoosy<Rule> && job.writes_elements() && strip.most_columns > 1;
  const int64_t most_rows = chunks.across ? V::kLanes : 1;
  Tally tally;
  job.rows.for_each_run(
      span.begin, span.end, [&](const int64_t* offset, int64_t first, int64_t length) NG_LAMBDA {
        for (int64_t i = 0; i < length; i += most_rows) {
          const int64_t rows = chunks.rows = smaller(most_rows, length - i);
          for (int k = 0; k < kRowOperands; ++k)
            chunks.start[k] = job.data[k] + offset[k] + i * stride[k];
          tally.use_lanes(rows), tally.position = first + i;
          if (uses_strips && strip.columns == 0) strip.copy_in(chunks.start, length - i);
          Row<C, Rule> row(chunks, strip, tally, uses_strips && strip.columns > 0);
          const Outcome<V> outcome = Rule::template apply<V>(row, options, tally);
          if (row.in_strip && ++strip.column == strip.columns) strip.copy_out();
          if (Rule::kBackward) continue;
          if (!job.writes_elements())
            store_lanes(outcome.value, chunks.start[kRowOut], job.dtype, stride[kRowOut], rows);
          if (job.data[kRowMask])
            store_mask(outcome.genuine, chunks.start[kRowMask], stride[kRowMask], rows);
        }
      });
  counts.join(tally.counts);
}

}  // namespace

void rows(const RowJob& job, Span span, Counts& counts) {
  with_row_rule(job, [&](auto rule) {
    using Rule = decltype(rule);
    (job.dtype == DType::kFloat64 ? run<double, Rule> : run<float, Rule>)(job, span, counts);
  });
}

}  // namespace numguard::cpu::NG_ISA
