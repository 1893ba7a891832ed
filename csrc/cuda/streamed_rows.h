// Rows of any length and layout, which are read again for each pass.
//
// Where rows are too few to fill the chip, each is split over blocks, and the kernel is launched
// once for each join of the rule and once more. Each launch replays the rule from the parts that
// earlier ones stored, and stops at the first join that it does not know yet.
#pragma once

#include "cuda/row_packets.h"

namespace numguard::cuda {

constexpr int64_t kFullGrid = 1024;
constexpr int kMostJoins = 4;
constexpr int kCachedBytes = 32 * 1024;  // a row up to this size stays in the cache between passes
constexpr int64_t kLongestSpan = 1 << 30;

struct Streaming {
  Group group;
  bool packed;  // whether a packet holds neighbours, or else elements that lie a group apart
  bool shifts;  // whether rows may begin inside a packet
  int pass;
  int span;  // the elements of one split
  Extent splits;
  int64_t blocks;
  // What each block found for each join, and first for the shift of a `Weighing`. Neighbouring
  // threads read neighbouring parts.
  char* parts;
  int64_t parts_of_join, row_step, split_step;
  char* unfinished;  // a flag for each block, from the last launch

  int64_t parts_bytes() const { return (kMostJoins + 1) * parts_of_join * sizeof(double); }
};

inline Streaming stream_rows(const RowJob& job) {
  constexpr int kLeastNumbers = 16, kAmpleBytes = 128;  // of each thread
  const int size = float_size(job.dtype);
  Streaming plan = {};
  const bool across = rows_lie_across(job);  // then a warp takes 32, if there are so many
  int width_bits = smaller(bits_for(ceil_div(job.length, kLeastNumbers)),
                           kThreadBits - (across ? smaller(bits_for(job.rows.count), 5) : 0));
  // A narrower group spends less on its joins.
  while (width_bits > 3 && 2 * job.length * size <= kAmpleBytes << width_bits &&
         job.rows.count << (width_bits - 1) >= kFullGrid * kThreads)
    --width_bits;
  plan.group = Group::of(width_bits, across);
  plan.packed = rows_are_packets(job, false);
  plan.shifts = !plan.packed && job.length > 1024 && rows_are_packets(job, true);
  plan.packed |= plan.shifts;
  const int64_t reach = job.length + (plan.shifts ? 16 / size - 1 : 0);
  // Each block reads the parts of all the splits of its rows, and across memory it has many rows.
  const int64_t least_span = kLeastNumbers << (width_bits + across);
  const int64_t row_blocks = ceil_div(job.rows.count, plan.group.count());
  const int64_t splits = smaller(kFullGrid / row_blocks, job.length / least_span);
  const bool repays_launches = splits >= 4 && job.length >= 8 * kLeastNumbers << width_bits;
  plan.span =
      smaller(repays_launches ? ceil_div(ceil_div(reach, splits), least_span) * least_span : reach,
              kLongestSpan);
  plan.splits = Extent::of(ceil_div(reach, plan.span));
  plan.blocks = row_blocks * plan.splits.size;
  plan.parts_of_join = job.rows.count * plan.splits.size;
  plan.row_step = across ? 1 : plan.splits.size, plan.split_step = across ? job.rows.count : 1;
  return plan;
}

// The places of a split count from the packet in which it begins. Those from `low` up to `high`
// belong to the row. In each round a thread takes some packets, the first of them `at` one place.
template <class T>
struct Stretch {
  static constexpr int N = Packet<T>::kSize;
  int low, high, width_bits;
  int packed;  // a bool would be packed and unpacked at each call

  NG_DEVICE int gap_bits() const { return packed ? 0 : width_bits; }
  NG_DEVICE int packet_at(int at, int packet) const { return at + (packet * N << width_bits); }
  // A packet that begins before the row holds its numbers from the front, and so that many fewer.
  NG_DEVICE int first(int place) const { return larger(place, low); }
  NG_DEVICE int live(int place) const {
    return smaller((high - place + (1 << gap_bits()) - 1) >> gap_bits(), N) - first(place) + place;
  }
  NG_DEVICE Pieces pieces(char* start, int64_t step, int place) const {
    return {start + first(place) * step, step << gap_bits()};
  }

  // The same, more quickly, for so many packets of elements a group apart that all exist.
  NG_DEVICE bool is_spread(int place, int packets) const {
    return !packed && place + ((packets * N - 1) << width_bits) < high;
  }
  NG_DEVICE Pieces spread(char* start, int64_t step, int place) const {
    return {start + static_cast<unsigned>(place) * step, step << width_bits};
  }
};

template <int kPackets>
struct Round {
  Bits packet[kPackets];
};

// The next three are for all but whole packets. One copy of each serves every pass.
template <int kPackets, class T>
NG_SHARED_CODE Round<kPackets> fetch_round(char* start, int64_t step, Stretch<T> stretch, int at,
                                           T padding) {
  constexpr int N = Packet<T>::kSize;
  Round<kPackets> round;
  if (stretch.is_spread(at, kPackets)) {
    Pieces from = stretch.spread(start, step, at);
    NG_UNROLL
    for (Bits& packet : round.packet) packet = gather(from, N, padding);
    return round;
  }
  NG_UNROLL
  for (int i = 0; i < kPackets; ++i) {
    const int place = stretch.packet_at(at, i);
    round.packet[i] = repeated(padding);
    if (place >= stretch.high) continue;
    const int live = stretch.live(place);
    Pieces from = stretch.pieces(start, step, place);
    round.packet[i] =
        stretch.packed && live == N ? load<Bits>(from.address) : gather(from, live, padding);
  }
  return round;
}

template <class T>
NG_SHARED_CODE void deposit_packet(char* start, int64_t step, Stretch<T> stretch, int place,
                                   Bits bits) {
  constexpr int N = Packet<T>::kSize;
  if (stretch.is_spread(place, 1)) {
    Pieces to = stretch.spread(start, step, place);
    return scatter<T>(to, N, bits);
  }
  const int live = stretch.live(place);
  Pieces to = stretch.pieces(start, step, place);
  if (stretch.packed && live == N) return store(to.address, bits);
  scatter<T>(to, live, bits);
}

// The user's mask, as numbers. Padding is not chosen.
template <int kPackets, class T>
NG_SHARED_CODE Round<kPackets> fetch_chosen(char* start, int64_t step, Stretch<T> stretch, int at) {
  constexpr int N = Packet<T>::kSize;
  Packet<uint32_t, (N + 3) / 4> bytes[kPackets] = {};
  NG_UNROLL
  for (int i = 0; i < kPackets; ++i) {
    const int place = stretch.packet_at(at, i), live = stretch.live(place);
    Pieces from = stretch.pieces(start, step, place);
    if (N >= 4 && from.jump == 1 && live == N && is_aligned(from.address, N)) {
      bytes[i] = load<std::remove_reference_t<decltype(bytes[i])>>(from.address);
      continue;
    }
    NG_UNROLL
    for (int j = 0; j < N; ++j) {
      const char* const address = from.next();
      bytes[i].item[j / 4] |= uint32_t{j < live ? load<uint8_t>(address) : uint8_t{0}} << j % 4 * 8;
    }
  }
  const T one = narrow<T>(Widened<T>(1));
  Round<kPackets> round;
  NG_UNROLL
  for (int i = 0; i < kPackets; ++i)
    round.packet[i] =
        packet_of<T>([&](int j) { return bytes[i].item[j / 4] & 255u << j % 4 * 8 ? one : T{}; });
  return round;
}

template <class T, class Rule>
struct StreamedRow : JoinedRow<StreamedRow<T, Rule>, T> {
  using C = Widened<T>;
  using V = OneLane<T>;
  static constexpr int N = Packet<T>::kSize;
  // A second packet of eight powers would add much code and hide no wait.
  static constexpr int kPackets = kIsOtherNorm<Rule> && N > 4 ? 1 : 2;
  const RowJob& job;
  const Streaming& plan;
  const Group& group = plan.group;
  PacketTally& tally;
  RowStarts start{job};  // of the split
  int split;
  C origin;  // the row's first element, for a rule that measures from it
  Stretch<T> stretch;
  unsigned whole_places;  // at which a round of whole packets can begin, from `low` on
  int joins = 0;
  bool is_real;
  Round<kPackets> x = {}, g = {};

  NG_DEVICE StreamedRow(const RowJob& job, const Streaming& plan, PacketTally& tally)
      : job(job), plan(plan), tally(tally) {
    const int64_t block = plan.splits.quotient(block_index());
    split = block_index() - block * plan.splits.size;
    // A group past the last row repeats it, since it must still take part in every vote.
    const int64_t index = group.row_in(block);
    is_real = index < job.rows.count;
    start.advance_from(job, 0, tally.position = is_real ? index : job.rows.count - 1);
    const char* const input = start.of[kRowIn];
    if (Rule::kSkipsPadding) origin = widen(load<T>(input));
    const int shift = plan.shifts ? reinterpret_cast<uintptr_t>(input) / sizeof(T) % N : 0;
    const int64_t begin = int64_t{split} * plan.span - shift;
    NG_UNROLL
    for (int k = 0; k < kRowOperands; ++k) start.of[k] += begin * job.step[k];
    const int high = larger<int64_t>(smaller<int64_t>(job.length - begin, plan.span), 0);
    stretch = {split ? 0 : shift, high, group.width_bits, plan.packed};
    const int reach = stretch.packet_at(stretch.low, kPackets - 1) + N;
    whole_places = plan.packed ? larger(stretch.high - reach + 1, 0) : 0;
    if (kChoosy<Rule> || Rule::kBackward) {
      const Bits same = repeated(kChoosy<Rule>       ? narrow<T>(C(1))
                                 : reads_gradients() ? T{}
                                                     : load<T>(start.of[kRowIncoming]));
      NG_UNROLL
      for (Bits& packet : g.packet) packet = same;
    }
  }

  // Whether this launch is the one that knows every join of the row.
  NG_DEVICE bool finishes() const { return is_real && (!plan.parts || joins == plan.pass); }
  NG_DEVICE bool leads() const { return finishes() && group.member() == 0 && split == 0; }

  NG_DEVICE bool reads_gradients() const {
    return Rule::kBackward && !kReduces<Rule> && job.step[kRowIncoming];
  }
  NG_DEVICE bool is_whole(int at) const {
    return NG_LIKELY(static_cast<unsigned>(at - stretch.low) < whole_places);
  }
  NG_DEVICE bool is_past_end(int at, int packet) const {
    return packet && stretch.packet_at(at, packet) >= stretch.high;
  }
  NG_DEVICE char* whole_packet(int k, int at, int packet) const {
    return start.of[k] + static_cast<unsigned>(stretch.packet_at(at, packet)) * sizeof(T);
  }

  NG_DEVICE void read_numbers(int at) {
    if (is_whole(at)) {
      NG_UNROLL
      for (int i = 0; i < kPackets; ++i) {
        x.packet[i] = load<Bits>(whole_packet(kRowIn, at, i));
        if (reads_gradients()) g.packet[i] = load<Bits>(whole_packet(kRowIncoming, at, i));
      }
    } else {
      const auto from = [&](int k, T padding) {
        return fetch_round<kPackets>(start.of[k], job.step[k], stretch, at, padding);
      };
      x = from(kRowIn, narrow<T>(C(Rule::kPadding)));
      if (reads_gradients()) g = from(kRowIncoming, T{});
    }
  }

  NG_DEVICE void read_chosen(int at) {
    if (kChoosy<Rule> && job.data[kRowChosen])
      g = fetch_chosen<kPackets>(start.of[kRowChosen], job.step[kRowChosen], stretch, at);
  }

  // Calls `body(at)` with each round read. A pass that goes backwards starts with what the last one
  // left in the cache.
  template <bool kNeedsNumbers = true, class Body>
  NG_DEVICE void visit(Body&& body) {
    int at = group.member() * (plan.packed ? N : 1), stride = kPackets * N << group.width_bits;
    if (joins % 2 && plan.span > kCachedBytes / static_cast<int>(sizeof(T)))
      at += (stretch.high - 1 - at) & -stride, stride = -stride;
    NG_NO_UNROLL
    for (; static_cast<unsigned>(at) < static_cast<unsigned>(stretch.high); at += stride) {
      if (kNeedsNumbers) read_numbers(at);
      read_chosen(at), body(at);
    }
  }

  // The part that a split has stored for a join, or with -1 for a shift.
  NG_DEVICE char* part(int join, int64_t of_split) const {
    return plan.parts + sizeof(C) * ((join + 1) * plan.parts_of_join +
                                     tally.position * plan.row_step + of_split * plan.split_step);
  }

  // This thread's share of the next join comes from earlier launches, from the row, or not yet.
  template <class Recall, class Add>
  NG_DEVICE void take_share(Recall&& recall, Add&& add_round) {
    if (plan.parts && joins < plan.pass) {
      NG_NO_UNROLL
      for (int i = group.member(); i < plan.splits.size; i += 1 << group.width_bits) recall(i);
    } else if (!plan.parts || joins == plan.pass) {
      visit(add_round);
    }
  }

  NG_DEVICE void keep_part(int join, C value) const {
    if (plan.parts && joins == plan.pass && group.member() == 0 && is_real)
      store(part(join, split), value);
  }

  template <class Join>
  NG_DEVICE V end_join(C share, Join join) {
    const C total = group.join(V(share), join).lane[0];
    keep_part(joins, total);
    ++joins;
    tally.lanes = leads();
    return V(total);
  }

  template <class Term, class Join>
  NG_DEVICE V join_all(C neutral, Term&& term, Join join) {
    C total = neutral;
    const auto add = [&](int at) {
      NG_UNROLL
      for (int i = 0; i < kPackets; ++i) {
        if (is_past_end(at, i)) break;
        LanesOf<T> terms = each_number<T>(term, x.packet[i], g.packet[i]);
        if (Rule::kSkipsPadding)
          terms = first_lanes(terms, stretch.live(stretch.packet_at(at, i)), neutral);
        total = join(total, join_lanes(terms, join));
      }
    };
    take_share([&](int i) { total = join(total, load<C>(part(joins, i))); }, add);
    return end_join(total, join);
  }

  // Both halves of a `Weighing`, in one pass. A thread's shift follows its largest number. If it
  // has many, it waits for one well above, or a slow rise would pile up the rounding of each move.
  NG_DEVICE void weigh(V& common_shift, V& common_total) {
    constexpr C kLowest = sizeof(C) == 8 ? -0x1.fffffffffffffp1023 : -0x1.fffffep127;
    const C margin = stretch.high >> group.width_bits > 32;
    C shift = kLowest, total = 0;
    const auto weight = [](C x) { return exponential_for<T>(V(x)).lane[0]; };
    const auto move_shift = [&](C to) { total *= weight(shift - to), shift = to; };
    const auto add = [&](int) {
      NG_UNROLL
      for (const Bits& packet : x.packet) {
        const LanesOf<T> numbers = widen_packet<T>(packet);
        const C peak = join_lanes(numbers, Maximum{});
        if (peak - shift > margin) move_shift(peak);
        total += join_lanes(exponential_for<T>(numbers - LanesOf<T>(shift)), Plus{});
      }
    };
    take_share(
        [&](int i) {
          const C its_shift = load<C>(part(-1, i)), its_total = load<C>(part(joins, i));
          move_shift(maximum(shift, its_shift));
          total += its_total * weight(its_shift - shift);
        },
        add);
    move_shift(group.join(V(shift), Maximum{}).lane[0]);
    keep_part(-1, shift);
    common_shift = V(shift), common_total = end_join(total, Plus{});
  }

  template <class Value>
  NG_DEVICE void write(Value&& value) {
    if (!finishes()) return;
    // A mean's gradient depends only on the mask.
    visit<!kChoosy<Rule>>([&](int at) {
      tally.was_right = true;
      NG_UNROLL
      for (int i = 0; i < kPackets; ++i) {
        if (is_past_end(at, i)) break;
        const Bits bits = hope_for_packet<T>(value, x.packet[i], g.packet[i], tally);
        if (is_whole(at)) {
          store(whole_packet(kRowOut, at, i), bits);
        } else {
          deposit_packet(start.of[kRowOut], job.step[kRowOut], stretch, stretch.packet_at(at, i),
                         bits);
        }
      }
      if (NG_LIKELY(tally.was_right)) return;
      NG_NO_UNROLL
      for (int i = 0; i < kPackets; ++i) {
        const int place = stretch.packet_at(at, i);
        repair_gradients<T>(value, job, start, stretch.first(place), 1 << stretch.gap_bits(),
                            stretch.live(place), tally);
      }
    });
  }

  NG_DEVICE V first() const { return V(origin); }
  NG_DEVICE V incoming() const { return V(widen(load<T>(start.of[kRowIncoming]))); }

  NG_DEVICE bool all(Flags<1> mask) const { return group.all(mask.lane[0]); }
};

template <class T, class Rule>
constexpr int kResidentStreams = sizeof(T) == 8 || kIsOtherNorm<Rule> ? 2 : 4 - Rule::kBackward;

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads, (kResidentStreams<T, Rule>))
    streamed_rows(const __grid_constant__ RowJob job, const __grid_constant__ Streaming plan,
                  const __grid_constant__ RowOptions<Widened<T>> options, Counter* counts) {
  // The last launches are only for rows that need a repair.
  if (plan.pass > 1 && !load<bool>(plan.unfinished + block_index())) return;
  PacketTally tally;
  StreamedRow<T, Rule> row(job, plan, tally);
  const auto outcome = Rule::template apply<OneLane<T>>(row, options, tally);
  if (!Rule::kBackward && row.leads()) {
    if (!job.writes_elements()) store(row.start.of[kRowOut], narrow<T>(outcome.value.lane[0]));
    if (job.data[kRowMask]) store(row.start.of[kRowMask], outcome.genuine.lane[0]);
  }
  if (plan.pass > 0) {
    const bool is_unfinished = barrier_any(row.joins > plan.pass);
    if (thread_index() == 0) store(plan.unfinished + block_index(), is_unfinished);
  }
  tally.flush(counts);
}

}  // namespace numguard::cuda

template <class V, class T, class Rule>
struct numguard::Weighing<V, numguard::cuda::StreamedRow<T, Rule>> {
  using Row = cuda::StreamedRow<T, Rule>;
  V shift, sum;

  NG_DEVICE explicit Weighing(Row& row) { row.weigh(shift, sum); }

  template <class Weight>
  NG_DEVICE V total(Row&, const Weight&) const {
    return sum;
  }
};
