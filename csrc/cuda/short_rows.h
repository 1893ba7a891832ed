// Rows that fit a tile, such as the scores of ten classes, the channels of a pixel or 197 attention
// scores. Each member of a group walks its own piece of a row, so no length is padded.
#pragma once

#include "cuda/row_tile.h"

namespace numguard::cuda {

template <class Rule>
constexpr bool kStagesGradients = Rule::kBackward && !kReduces<Rule>;

// Each lane is a row of its own. Gradients, or the user's mask, lie one tile behind their values.
template <class T, class Rule>
struct ShortRow : JoinedRow<ShortRow<T, Rule>, T> {
  using C = Widened<T>;
  static constexpr int N = rows_at_once(sizeof(T));
  using V = Lanes<C, N>;
  const Tiling& tiling;
  char *start, *begin, *end;  // of the first lane's row, and of this thread's piece of it
  int gap, lane_gap;          // in bytes
  V one_gradient{0};
  bool has_mask = false;
  Flags<N> counts;  // whether this thread speaks for a lane's row

  NG_DEVICE ShortRow(const Tiling& tiling, T* staged, int length) : tiling(tiling) {
    const Group& group = tiling.group;
    const int first = group.member() * tiling.piece;
    gap = computed_once<int>(tiling.element_gap * sizeof(T));
    lane_gap = computed_once<int>(group.count() * tiling.row_gap * sizeof(T));
    start = reinterpret_cast<char*>(staged + group.number() * tiling.row_gap);
    begin = computed_once_in_shared(start + smaller(first, length) * gap);
    end = computed_once_in_shared(start + smaller(first + tiling.piece, length) * gap);
  }

  NG_DEVICE void take_next_rows() {
    start += N * lane_gap, begin = computed_once_in_shared(begin + N * lane_gap);
    end = computed_once_in_shared(end + N * lane_gap);
  }

  NG_DEVICE T& number(char* place, int lane) const { return at<T>(place + lane * lane_gap); }
  NG_DEVICE V numbers_at(char* place) const { NG_EACH_LANE(V, widen(number(place, i))); }

  // Calls `body(place, result of term)`.
  template <class Term, class Body>
  NG_DEVICE void visit(Term&& term, Body&& body) const {
    if (begin == end) return;
    char* place = begin;
    NG_NO_UNROLL
    do {
      const V g = kStagesGradients<Rule> || has_mask ? numbers_at(place + 16 * kTilePackets)
                  : kChoosy<Rule>                    ? V(1)
                                                     : one_gradient;
      body(place, term(numbers_at(place), g));
    } while ((place += gap) != end);
  }

  template <class Term, class Join>
  NG_DEVICE V join_all(C neutral, Term&& term, Join join) const {
    V total(neutral);
    visit(term, [&](char*, V x) { total = join_each(total, x, join); });
    return tiling.group.join(total, join);
  }

  template <class Value>
  NG_DEVICE void write(Value&& value) const {
    visit(value, [&](char* place, V x) {
      if constexpr (N == 2) {
        const Packet<T, 2> pair = narrow_pair<T>(x.lane[0], x.lane[1]);
        number(place, 0) = pair.item[0], number(place, 1) = pair.item[1];
      } else {
        number(place, 0) = narrow<T>(x.lane[0]);
      }
    });
  }

  NG_DEVICE V first() const {
    const V x = numbers_at(start);
    if (Rule::kBackward && tiling.group.member_bits) barrier();  // now a result may take its place
    return x;
  }

  NG_DEVICE V incoming() const { return one_gradient; }

  NG_DEVICE bool all(Flags<N> mask) const { return tiling.group.all(!any(counts && !mask)); }
};

// Forward does best with six blocks resident, but sm_75 allows no bound above four, and that would
// invite more registers than no bound does.
template <class T, class Rule>
__global__ void __launch_bounds__(kThreads, Rule::kBackward ? 4 : 0)
    short_rows(const __grid_constant__ RowJob job, const __grid_constant__ Tiling tiling,
               const __grid_constant__ RowOptions<Widened<T>> options, Counter* counts) {
  using Row = ShortRow<T, Rule>;
  using V = typename Row::V;
  __shared__ Bits staged[kStagesGradients<Rule> || kChoosy<Rule> ? 2 : 1][kTilePackets];
  const RowTile<T> tile(job, tiling);
  const bool has_mask = kChoosy<Rule> && job.data[kRowChosen];
  tile.template read<1 + kStagesGradients<Rule>>(staged);
  if (has_mask) tile.read_chosen(staged[kChoosy<Rule>]);
  barrier();  // the rows are staged

  const Group& group = tiling.group;
  const int number = computed_once(group.number()), groups = computed_once(group.count());
  const int counted_rows = computed_once(Rule::kBackward || !group.member() ? tile.rows : 0);
  Row own(tiling, tile.numbers(staged[0]) + tile.shift, job.length);
  own.has_mask = has_mask;
  Tally tally;
  tally.lane_step = groups;
  // Groups past the last row must still take part in every join. Nothing reads what they compute.
  NG_NO_UNROLL
  for (int turn = 0; turn < tile.rows; turn += Row::N * groups, own.take_next_rows()) {
    const int row = turn + number;
    const auto for_each_row = [&](auto body) {
      NG_UNROLL
      for (int i = 0; i < Row::N; ++i) {
        if (row + i * groups < counted_rows) body(i, row + i * groups);
      }
    };
    if (Rule::kBackward && kReduces<Rule>) {
      for_each_row([&](int i, int each) {
        own.one_gradient.lane[i] = widen(load<T>(tile.row_at(kRowIncoming, each)));
      });
    }
    tally.lanes = 0;
    NG_UNROLL
    for (int i = 0; i < Row::N; ++i)
      tally.lanes += own.counts.lane[i] = row + i * groups < counted_rows;
    tally.position = tile.first + row;
    const auto outcome = Rule::template apply<V>(own, options, tally);
    if (Rule::kBackward || !(kReduces<Rule> || job.data[kRowMask])) continue;
    for_each_row([&](int i, int each) {
      if (kReduces<Rule>) store(tile.row_at(kRowOut, each), narrow<T>(outcome.value.lane[i]));
      if (job.data[kRowMask]) store(tile.row_at(kRowMask, each), outcome.genuine.lane[i]);
    });
  }
  if (Rule::kBackward || !kReduces<Rule>) {
    barrier();  // the results are staged
    tile.write(staged[0]);
  }
  tally.flush(counts);
}

}  // namespace numguard::cuda
