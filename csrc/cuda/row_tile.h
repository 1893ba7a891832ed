// A block copies a tile of rows to shared memory and back as they are stored, in packets wherever
// the rows begin and end. An operand that is stored in another way moves a number at a time.
#pragma once

#include <optional>

#include "cuda/row_group.h"

namespace numguard::cuda {

constexpr int kStagedPackets = 4;  // of each thread
constexpr int kTilePackets = kStagedPackets * kThreads;

// A thread computes two 16-bit rows at once, since it has half the time for each number.
NG_INLINE constexpr int rows_at_once(int item_size) { return 4 / item_size; }

// A tile lies within one run of rows along the innermost dimension of the job's loop. In shared
// memory it is its rows one after another, or with `across` a line for each of their elements.
struct Tiling {
  Group group;
  bool across;
  unsigned unpacked;  // bit k: operand k is not stored like that, or its packets are out of step
  int model;          // the operand whose packets those of a tile match
  int rows, piece;    // of a tile, and the elements of a group's member
  int row_gap, element_gap;                // in shared memory
  int line_bits;                           // count the packets of a line, or else of the tile
  unsigned inverse_gap;                    // 2^31 over the larger gap, rounded up
  int64_t jump[kRowMask][kStagedPackets];  // from a thread's first packet to each, in bytes
  Extent tiles_in_run;
  int64_t tiles;
};

inline bool moves_in_packets(const RowJob& job, const Tiling& tiling, int k) {
  const int64_t size = float_size(job.dtype);
  const auto apart = [&](int64_t own, int64_t model) { return own - (tiling.across ? 0 : model); };
  int64_t low_bits = apart(reinterpret_cast<intptr_t>(job.data[k]),
                           reinterpret_cast<intptr_t>(job.data[tiling.model]));
  for (int dim = 1; dim < job.rows.ndim; ++dim)
    low_bits |= apart(job.rows.stride[dim][k], job.rows.stride[dim][tiling.model]);
  if (tiling.across) low_bits |= job.step[k] | job.rows.extent[0].size * size;
  return low_bits % 16 == 0 && job.rows.stride[0][k] == (tiling.across ? 1 : job.length) * size &&
         (tiling.across || job.step[k] == size);
}

inline std::optional<Tiling> tile_short_rows(const RowJob& job) {
  const int size = float_size(job.dtype), at_once = rows_at_once(size);
  const int64_t run = job.rows.extent[0].size;
  Tiling tiling = {};
  tiling.model = job.writes_elements() ? kRowOut : kRowIn;
  const bool is_dense = moves_in_packets(job, tiling, tiling.model);
  tiling.across = !is_dense && rows_lie_across(job);
  // A tile that may begin inside a packet needs room for that. Eight short rows are whole packets.
  const bool may_shift = !tiling.across && (job.rows.ndim > 1 || job.length > kTilePackets / 2 ||
                                            !is_aligned(job.data[tiling.model], 16));
  const int64_t fitting = 16 * (kTilePackets - may_shift) / size / job.length;
  if (fitting < (tiling.across ? 32 / size : at_once)) return {};  // a line is a sector at least
  int rows = at_once;
  while (2 * rows <= smaller<int64_t>(fitting, at_once * kThreads)) rows *= 2;
  if (job.rows.ndim > 1 && 2 * run < rows) return {};
  tiling.group = Group::of(kThreadBits - bits_for(rows / at_once), tiling.across);
  while (2 * rows <= smaller(fitting, run)) rows *= 2;  // for a thread to take in turns
  tiling.rows = rows;
  // Pieces of an even length would meet in the same banks.
  tiling.piece = ceil_div(job.length, 1 << tiling.group.width_bits) | 1;
  tiling.row_gap = tiling.across ? 1 : job.length, tiling.element_gap = tiling.across ? rows : 1;
  tiling.inverse_gap = ceil_div(1u << 31, tiling.row_gap * tiling.element_gap);
  tiling.line_bits = bits_for(tiling.across ? rows * size / 16 : kTilePackets);
  for (int k = 0; k < kRowMask; ++k) {
    const bool is_in_step = (is_dense || tiling.across) && moves_in_packets(job, tiling, k);
    const bool is_staged =
        k == kRowIn || (job.writes_elements() && k == kRowOut) || (job.backward && !job.reduces());
    tiling.unpacked |= (is_staged && !is_in_step) << k;
    for (int i = 0; i < kStagedPackets; ++i) {
      const int line = i * kThreads >> tiling.line_bits;
      tiling.jump[k][i] = line * job.step[k] + 16 * (i * kThreads - (line << tiling.line_bits));
    }
  }
  tiling.tiles_in_run = Extent::of(ceil_div(run, rows));
  tiling.tiles = job.rows.count / run * tiling.tiles_in_run.size;
  return tiling;
}

// The rows of this block, and their way to and from shared memory.
template <class T>
struct RowTile {
  static constexpr int N = Packet<T>::kSize;
  const RowJob& job;
  const Tiling& tiling;
  int64_t first;
  RowStarts start{job};
  int rows, shift = 0;   // the second: the places of the first packet that lie before the tile
  unsigned own_packets;  // bit i: this thread's packet i lies wholly within the tile
  int loose = -1;        // its one place, if any, in the two packets that do not

  NG_DEVICE RowTile(const RowJob& job, const Tiling& tiling) : job(job), tiling(tiling) {
    const int64_t run = job.rows.ndim > 1 ? tiling.tiles_in_run.quotient(block_index()) : 0;
    const int64_t within_run = (block_index() - run * tiling.tiles_in_run.size) * tiling.rows;
    first = run * job.rows.extent[0].size + within_run;
    rows = smaller<int64_t>(tiling.rows, job.rows.extent[0].size - within_run);
    start.advance(job, 0, within_run);
    if (job.rows.ndim > 1) start.advance_from(job, 1, run);
    tiling.across ? share_lines() : share_rows();
  }

  template <class Exists>
  NG_DEVICE void share_packets(Exists&& exists) {
    unsigned bits = 0;
    NG_UNROLL
    for (int i = 0; i < kStagedPackets; ++i) bits |= exists(i * kThreads + thread_index()) << i;
    own_packets = computed_once(bits);
  }

  NG_DEVICE void share_lines() {
    const int packets = static_cast<int>(job.length) << tiling.line_bits;
    share_packets([&](int packet) { return packet < packets && place_in_line(packet) * N < rows; });
  }

  NG_DEVICE void share_rows() {
    const char* const model = tiling.model == kRowIn ? start.of[kRowIn] : start.of[kRowOut];
    shift = reinterpret_cast<uintptr_t>(model) / sizeof(T) % N;
    const unsigned thread = thread_index(), count = rows * static_cast<int>(job.length);
    const unsigned first_whole = shift > 0;
    const unsigned wholes = larger((shift + count) / N, first_whole) - first_whole;
    share_packets([&](int packet) { return packet - first_whole < wholes; });
    const unsigned place = thread < first_whole * N ? thread : thread + wholes * N;
    if (place - shift < count) loose = place;
  }

  NG_DEVICE char* row_at(int k, int row) const { return start.of[k] + row * job.rows.stride[0][k]; }
  NG_DEVICE static T* numbers(Bits* staged) { return reinterpret_cast<T*>(staged); }
  NG_DEVICE int place_in_line(int packet) const { return packet & ((1 << tiling.line_bits) - 1); }
  NG_DEVICE bool is_packed(int k) const { return NG_LIKELY(!(tiling.unpacked >> k & 1)); }
  NG_DEVICE bool has_packet(int i) const { return own_packets >> i & 1; }
  NG_DEVICE char* loose_at(int k) const {
    return start.of[k] + unsigned(loose - shift) * sizeof(T);
  }

  // Calls `body(i, address)` for this thread's packets.
  template <class Body>
  NG_DEVICE void for_each_packet(int k, Body&& body) const {
    const unsigned line = thread_index() >> tiling.line_bits;
    const int within = place_in_line(thread_index()) * 16 - shift * sizeof(T);
    char* const first = computed_once(start.of[k] + line * job.step[k] + within);
    NG_UNROLL
    for (int i = 0; i < kStagedPackets; ++i) {
      if (has_packet(i)) body(i, i ? first + tiling.jump[k][i] : first);
    }
  }

  // Where the places of the tile lie in an operand of any layout.
  struct Walk {
    char* start;
    int64_t outer_step, inner_step;
    unsigned outers, inners, gap, inverse_gap;

    NG_DEVICE char* address(unsigned place, bool& exists) const {
      const unsigned outer = uint64_t{2 * place} * inverse_gap >> 32, inner = place - outer * gap;
      exists = outer < outers && inner < inners;
      return computed_once(start + outer * outer_step + inner * inner_step);
    }
  };

  NG_DEVICE Walk walk(int k, char* start) const {
    const int64_t stride = job.rows.stride[0][k], step = job.step[k];
    const unsigned length = job.length, count = rows;
    if (tiling.across)
      return {start, step, stride, length, count, unsigned(tiling.rows), tiling.inverse_gap};
    return {start, stride, step, count, length, length, tiling.inverse_gap};
  }
  NG_DEVICE int places() const { return tiling.rows * static_cast<int>(job.length); }

  template <int kInputs>
  NG_DEVICE void read(Bits (*staged)[kTilePackets]) const {
    Bits* const own = computed_once_in_shared(staged[0] + thread_index());
    // Every load is on its way before the first is waited for.
    Bits whole[kInputs][kStagedPackets];
    T single[kInputs];
    NG_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      if (!is_packed(k)) continue;
      for_each_packet(k, [&](int i, char* from) { whole[k][i] = load<Bits>(from); });
      if (loose >= 0) single[k] = load<T>(loose_at(k));
    }
    NG_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      if (!is_packed(k)) continue;
      NG_UNROLL
      for (int i = 0; i < kStagedPackets; ++i) {
        if (has_packet(i)) own[k * kTilePackets + i * kThreads] = whole[k][i];
      }
      if (loose >= 0) numbers(staged[k])[loose] = single[k];
    }
    if (NG_LIKELY(!tiling.unpacked)) return;
    NG_NO_UNROLL
    for (int k = 0; k < kInputs; ++k) {
      if (!is_packed(k))
        read_numbers<T>(walk(k, k ? start.of[kRowIncoming] : start.of[kRowIn]), staged[k],
                        [](T number) { return number; });
    }
  }

  // The user's mask, as numbers.
  NG_DEVICE void read_chosen(Bits* staged) const {
    const T one = narrow<T>(1.0f);
    read_numbers<uint8_t>(walk(kRowChosen, start.of[kRowChosen]), staged,
                          [&](uint8_t chosen) { return chosen ? one : T{}; });
  }

  template <class Stored, class Convert>
  NG_DEVICE void read_numbers(const Walk& walk, Bits* staged, Convert&& convert) const {
    constexpr int kAtOnce = 6;
    T* const to = numbers(staged) + shift;
    NG_NO_UNROLL
    for (int place = thread_index(); place < places(); place += kAtOnce * kThreads) {
      Stored loaded[kAtOnce] = {};
      bool is_real[kAtOnce];
      NG_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const char* const from = walk.address(place + i * kThreads, is_real[i]);
        if (is_real[i]) loaded[i] = load<Stored>(from);
      }
      NG_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (is_real[i]) to[place + i * kThreads] = convert(loaded[i]);
      }
    }
  }

  NG_DEVICE void write(Bits* staged) const {
    if (is_packed(kRowOut)) {
      const Bits* const own = computed_once_in_shared(staged + thread_index());
      for_each_packet(kRowOut, [&](int i, char* to) { store(to, Bits(own[i * kThreads])); });
      if (loose >= 0) store(loose_at(kRowOut), T(numbers(staged)[loose]));
      return;
    }
    const Walk out = walk(kRowOut, start.of[kRowOut]);
    const T* const from = computed_once_in_shared(numbers(staged) + shift);
    NG_NO_UNROLL
    for (int place = thread_index(); place < places(); place += kThreads) {
      bool is_real;
      char* const to = out.address(place, is_real);
      if (is_real) store(to, T(from[place]));
    }
  }
};

}  // namespace numguard::cuda
