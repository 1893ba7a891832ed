// Rows that fit the registers of a group of threads.
#pragma once

#include <optional>

#include "cuda/row_packets.h"

namespace numguard::cuda {

constexpr int kHeldNumbers = 16;  // of each thread

struct Holding {
  Group group;
  bool packed;  // whether a packet holds neighbours, or else elements a group apart
  int pieces;   // of a row: packets, or else numbers
  // In bytes: to the next piece, and to the next of the same thread.
  int64_t step[kRowMask], jump[kRowMask];
};

inline std::optional<Holding> hold_rows(const RowJob& job) {
  const int size = float_size(job.dtype), width_bits = bits_for(ceil_div(job.length, kHeldNumbers));
  const bool across = rows_lie_across(job);
  // Across memory a block takes a sector of rows. Eight floats that begin inside a packet nearly
  // always lie in two.
  const int sector = job.step[kRowIn] % 16 == 0 ? 32 / size : 16;
  const int64_t least_rows = across ? smaller<int64_t>(job.rows.count, sector) : 1;
  if (width_bits > kThreadBits - bits_for(least_rows)) return {};
  Holding plan = {Group::of(width_bits, across), false, 0, {}, {}};
  plan.packed = job.length * size % 16 == 0 && rows_are_packets(job, false);
  plan.pieces = plan.packed ? job.length * size / 16 : job.length;
  for (int k = 0; k < kRowMask; ++k) {
    plan.step[k] = plan.packed ? 16 : job.step[k];
    plan.jump[k] = plan.step[k] * (1 << width_bits);
  }
  return plan;
}

template <class T, class Rule>
struct PacketRow : JoinedRow<PacketRow<T, Rule>, T> {
  using C = Widened<T>;
  using V = OneLane<T>;
  static constexpr int N = Packet<T>::kSize, kPackets = kHeldNumbers / N;
  const RowJob& job;
  const Holding& plan;
  const Group& group = plan.group;
  PacketTally& tally;
  RowStarts start{job};
  int count;  // of this thread's numbers that belong to the row
  bool is_real;
  Bits x[kPackets], g[kPackets] = {};

  NG_DEVICE PacketRow(const RowJob& job, const Holding& plan, PacketTally& tally)
      : job(job), plan(plan), tally(tally) {
    // A group past the last row repeats it, since it must still take part in every vote.
    const int64_t index = group.row_in(block_index());
    is_real = index < job.rows.count;
    start.advance_from(job, 0, tally.position = is_real ? index : job.rows.count - 1);
    tally.lanes = leads();
    count = group.share_of(plan.pieces) * (plan.packed ? N : 1);
    read(kRowIn, x, narrow<T>(C(Rule::kPadding)));
    if constexpr (Rule::kBackward) {
      if (!kReduces<Rule> && NG_LIKELY(job.step[kRowIncoming])) {
        read(kRowIncoming, g, T{});
      } else {
        const Bits one_gradient = repeated(load<T>(start.of[kRowIncoming]));
        NG_UNROLL
        for (Bits& packet : g) packet = one_gradient;
      }
    }
  }

  NG_DEVICE bool leads() const { return is_real && group.member() == 0; }
  NG_DEVICE Pieces pieces(int k) const {
    return {start.of[k] + plan.step[k] * static_cast<unsigned>(group.member()), plan.jump[k]};
  }

  NG_DEVICE void read(int k, Bits* packets, T padding) const {
    Pieces from = pieces(k);
    if (plan.packed) {
      NG_UNROLL
      for (int i = 0; i < kPackets; ++i) {
        const char* const address = from.next();
        packets[i] = i * N < count ? load<Bits>(address) : repeated(padding);
      }
      return;
    }
    NG_UNROLL
    for (int i = 0; i < kPackets; ++i) packets[i] = gather(from, count - i * N, padding);
  }

  template <class Term, class Join>
  NG_DEVICE V join_all(C neutral, Term&& term, Join join) const {
    V total(neutral);
    NG_UNROLL
    for (int i = 0; i < kPackets; ++i) {
      LanesOf<T> terms = each_number<T>(term, x[i], g[i]);
      if (Rule::kSkipsPadding) terms = first_lanes(terms, count - i * N, neutral);
      total.lane[0] = join(total.lane[0], join_lanes(terms, join));
    }
    return group.join(total, join);
  }

  template <class Value>
  NG_DEVICE void write(Value&& value) const {
    if (!is_real) return;
    Pieces to = pieces(kRowOut);
    NG_UNROLL
    for (int i = 0; i < kPackets; ++i) {
      if (i * N >= count) break;
      const Bits bits = hope_for_packet<T>(value, x[i], g[i], tally);
      plan.packed ? store(to.next(), bits) : scatter<T>(to, count - i * N, bits);
    }
    if (NG_LIKELY(tally.was_right)) return;
    NG_NO_UNROLL
    for (int i = 0; i < count; i += N) {
      repair_gradients<T>(value, job, start,
                          (i << group.width_bits) + group.member() * (plan.packed ? N : 1),
                          plan.packed ? 1 : 1 << group.width_bits, smaller(count - i, N), tally);
    }
  }

  NG_DEVICE V first() const { return V(widen(load<T>(start.of[kRowIn]))); }

  NG_DEVICE bool all(Flags<1> mask) const { return group.all(mask.lane[0]); }
};

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads, Rule::kBackward ? 3 : 4)
    held_rows(const __grid_constant__ RowJob job, const __grid_constant__ Holding plan,
              const __grid_constant__ RowOptions<Widened<T>> options, Counter* counts) {
  PacketTally tally;
  PacketRow<T, Rule> row(job, plan, tally);
  const auto outcome = Rule::template apply<OneLane<T>>(row, options, tally);
  if (!Rule::kBackward && row.leads()) {
    if (kReduces<Rule>) store(row.start.of[kRowOut], narrow<T>(outcome.value.lane[0]));
    if (job.data[kRowMask]) store(row.start.of[kRowMask], outcome.genuine.lane[0]);
  }
  tally.flush(counts);
}

}  // namespace numguard::cuda
