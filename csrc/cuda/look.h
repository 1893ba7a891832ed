// Looking for faults in a tile. A clean tile writes nothing. A bad packet is classified while it is
// in registers; only a tile of another order, or of complex or float8 numbers, is read again.
#pragma once

#include "cuda/batch.h"
#include "cuda/block.h"

namespace numguard::cuda {

// One thread's share of a tile's faults.
struct Faults {
  unsigned kinds = 0;      // a byte for each Kind, since a thread has at most 2^7 elements
  int first = kTileBytes;  // within the tile, if there is one

  NG_DEVICE void add(Kind kind, unsigned count) { kinds += count << 8 * kind; }
  NG_DEVICE void note(int index) { first = smaller(first, index); }
};

// The numbers of a packet, a 32-bit word at a time. Each test leaves its answer in the sign bit.
template <class T>
struct Words {
  static constexpr int kBits = 8 * sizeof(T);
  using W = typename Word<sizeof(T) == 8 ? 8 : 4>::Type;
  using P = Packet<W>;
  static constexpr W kOnes = sizeof(T) == 2 ? 0x10001 : 1, kSigns = kOnes << (kBits - 1);
  static constexpr int kFraction = sizeof(T) == 8            ? 52
                                   : sizeof(T) == 4          ? 23
                                   : std::is_same_v<T, Half> ? 10
                                                             : 7;
  static constexpr W kCarry = kOnes << kFraction;

  NG_DEVICE static W bad(W word) { return ((word & ~kSigns) + kCarry) & kSigns; }
  NG_DEVICE static W nan(W word) { return ((word & ~kSigns) + (kCarry - kOnes)) & kSigns; }
  NG_DEVICE static unsigned top(W signs) { return signs >> (8 * sizeof(W) - 32); }

  // Counts the faults of a packet that starts at element `index` of its tile, and fills them.
  NG_DEVICE static void examine(P& packet, int index, T fill, Faults& faults) {
    const W pattern = bit_cast<typename Word<sizeof(T)>::Type>(fill) * kOnes;
    // The signs of all words, side by side in one.
    unsigned all = 0, nans = 0, negatives = 0;
    int first = 0;
    NG_UNROLL
    for (int i = P::kSize - 1; i >= 0; --i) {
      const W word = packet.item[i], signs = bad(word);
      all |= top(signs) >> i, nans |= top(nan(word)) >> i, negatives |= top(word & signs) >> i;
      if (signs) first = sizeof(T) == 2 ? 2 * i + !(signs & 0x8000) : i;
      const W lanes = (signs - (signs >> (kBits - 1))) | signs;
      packet.item[i] = (word & ~lanes) | (pattern & lanes);
    }
    if (!all) return;
    faults.add(kNaN, count_bits(nans)),
        faults.add(kNegativeInfinity, count_bits(negatives & ~nans));
    faults.add(kPositiveInfinity, count_bits(all & ~nans & ~negatives)), faults.note(index + first);
  }
};

// Whether a magnitude reaches some bits, by default those of infinity. Of a double it reads only
// the upper half, which has the exponent and 20 more bits.
template <class T>
struct Ceiling {
  using Of = Words<T>;
  static constexpr unsigned kSigns = sizeof(T) == 2 ? 0x80008000 : 0x80000000;
  unsigned carry;

  NG_DEVICE Ceiling() : carry(Of::top(Of::kCarry)) {}
  NG_DEVICE explicit Ceiling(uint64_t bits) : carry(kSigns - Of::top(bits * Of::kOnes)) {}

  NG_DEVICE unsigned test(typename Of::W word) const {
    return ((Of::top(word) & ~kSigns) + carry) & kSigns;
  }

  NG_DEVICE bool is_reached(T number) const {
    return test(bit_cast<typename Word<sizeof(T)>::Type>(number));
  }

  NG_DEVICE bool is_reached(const typename Of::P& packet) const {
    unsigned signs = 0;
    NG_UNROLL
    for (int i = 0; i < Of::P::kSize; ++i) signs |= test(packet.item[i]);
    return signs != 0;
  }
};

// Whether this thread's share of the tile reaches the ceiling, after any scaling. With
// `classifies`, it also counts and fills the faults. `see` is shown every number, in packets.
template <class T, class See>
NG_DEVICE bool look(const Tile& tile, double factor, bool classifies, const ScanEffects& effects,
                    Faults& faults, See&& see, Ceiling<T> ceiling = {}) {
  const bool scales = factor != 1;
  const auto index_of = [&](const char* address) {
    return static_cast<unsigned>(address - tile.dense_start()) / sizeof(T);
  };
  const T fill = narrow<T>(effects.fill);
  bool bad = false;
  tile.visit(
      [&](char* address, Packet<uint64_t> loaded) {
        auto numbers = bit_cast<Bits>(loaded);
        if (scales) {
          const auto wide = widen_packet<T>(numbers);
          numbers = narrow_packet<T>(wide * decltype(wide)(factor));
        }
        see(bit_cast<Packet<T>>(numbers));
        auto words = bit_cast<typename Words<T>::P>(numbers);
        if (!NG_LIKELY(!ceiling.is_reached(words))) {
          bad = true;
          auto filled = words;
          if (classifies) Words<T>::examine(filled, index_of(address), fill, faults);
          if (classifies && effects.fills) return store(address, filled);
        }
        if (scales) store(address, words);
      },
      [&](char* address) {
        T number = load<T>(address);
        if (scales) store(address, number = scaled(number, factor));
        see(Packet<T, 1>{{number}});
        if (!ceiling.is_reached(number)) return;
        bad = true;
        if (!classifies || is_finite(widen(number))) return;
        const auto wide = widen(number);
        faults.add(wide > 0 ? kPositiveInfinity : wide < 0 ? kNegativeInfinity : kNaN, 1);
        faults.note(index_of(address));
        if (effects.fills) store(address, fill);
      });
  return bad;
}

// Integer atomics make the counts and the first index the same in any order of blocks.
NG_DEVICE void report(const Tile& tile, Faults faults, bool is_classified,
                      const ScanEffects& effects, Counter* counts) {
  Counter first = faults.kinds ? kLastIndex - tile.begin - faults.first : 0;
  for (int i = thread_index(); !is_classified && i < tile.count; i += kThreads) {
    int64_t index;
    char* const element = tile.element(i, index);
    const Kind kind = classify(element, tile.tensor.parts, BitTest::of(tile.tensor.dtype));
    if (kind == kFinite) continue;
    faults.add(kind, 1), first = larger<Counter>(first, kLastIndex - index);
    if (effects.fills) overwrite(element, tile.tensor, effects.fill);
  }
  Counter kinds = 0;  // 16 bits for each, since a tile has at most 2^15 elements
  for (int kind = 0; kind < kFinite; ++kind)
    kinds |= Counter{faults.kinds >> 8 * kind & 0xff} << 16 * kind;
  kinds = reduce_block(kinds);
  first = reduce_block(first, Larger{});
  Counter* const row = reinterpret_cast<Counter*>(effects.rows) + 4 * int64_t{tile.tensor.place};
  if (thread_index() == kFinite && effects.rows) atomic_max(row + kFinite, first);
  if (thread_index() >= kFinite) return;
  const Counter count =
      (kinds >> 16 * thread_index() & 0xffff) * (tile.loop ? tile.loop->repeats : 1);
  if (count && effects.rows) atomic_add(row + thread_index(), count);
  if (count && counts) atomic_add(counts + kNonfiniteInput, count);
}

}  // namespace numguard::cuda
