// A hash table from integer coordinates to rows: open addressing with linear probing.
//
// A slot is 0 when empty. Otherwise its low bits hold the row plus 1, and the bits left over hold
// part of the hash, which spares most reads of a coordinate. A hit always compares the whole
// coordinate. Thread order decides which slot a row takes, but never what a lookup returns.
#pragma once

#include "core/dtype.h"
#include "core/ledger.h"

namespace numguard {

constexpr int kMaxCoordinateWidth = 8;

// Zero beyond the table's width. `kWidth` is 4 or 8.
template <int kWidth>
struct Key {
  int32_t value[kWidth];
  bool fits;  // an int64 beyond the int32 range is in no table

  NG_INLINE uint64_t hash() const {
    // Each round is a bijection that spreads every bit, so grids and strides do not cluster.
    uint64_t state = 0;
    NG_UNROLL
    for (int i = 0; i < kWidth; i += 2) {
      state += static_cast<uint32_t>(value[i]) | uint64_t{static_cast<uint32_t>(value[i + 1])}
                                                     << 32;
      state = (state ^ state >> 32) * 0x9e3779b97f4a7c15;
      state = (state ^ state >> 29) * 0xd6e8feb86659fd93;
    }
    return state;
  }
};

struct CoordinateJob {
  bool builds;  // insert the queries, which are the table's own coordinates
  uint32_t* slots;
  int64_t capacity;
  uint32_t row_mask;
  const int32_t* coordinates;
  int width;

  const char* queries;
  bool queries_are_int64;
  int64_t count, query_stride, coordinate_stride;
  int64_t* rows;
  bool* mask;

  // For a lookup that also reads: rows of `features` go to the contiguous `out`.
  const char* features;
  char* out;
  int64_t feature_stride, row_bytes;
  alignas(16) char fill[16];

  template <int kWidth>
  NG_INLINE Key<kWidth> key(int64_t query) const {
    Key<kWidth> key{{}, true};
    const char* address = queries + query * query_stride;
    NG_UNROLL
    for (int i = 0; i < kWidth; ++i, address += coordinate_stride) {
      if (i >= width) break;
      const int64_t value = queries_are_int64 ? at<int64_t>(address) : at<int32_t>(address);
      key.value[i] = static_cast<int32_t>(value);
      key.fits &= key.value[i] == value;
    }
    return key;
  }

  NG_INLINE int64_t home(uint64_t hash) const { return multiply_high(hash, capacity); }
  NG_INLINE int64_t next(int64_t place) const { return place + 1 == capacity ? 0 : place + 1; }
  NG_INLINE uint32_t tag(uint64_t hash) const { return static_cast<uint32_t>(hash) & ~row_mask; }
  NG_INLINE int64_t row(uint32_t slot) const { return int64_t{slot & row_mask} - 1; }

  template <int kWidth>
  NG_INLINE bool holds(uint32_t slot, const Key<kWidth>& key, uint64_t hash) const {
    if ((slot & ~row_mask) != tag(hash)) return false;
    const int32_t* stored = coordinates + row(slot) * width;
    bool same = key.fits;
    NG_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < width) same &= stored[i] == key.value[i];
    }
    return same;
  }

  // The row of a key, or -1. The table is never full, so the search ends.
  template <int kWidth>
  NG_INLINE int64_t find(const Key<kWidth>& key, uint64_t hash) const {
    for (int64_t place = home(hash);; place = next(place)) {
      const uint32_t slot = slots[place];
      if (slot == 0 || holds(slot, key, hash)) return row(slot);
    }
  }

  // Returns false for a duplicate, of which the lowest row stays in the table.
  // `swap(address, expected, desired)` is an atomic compare-and-swap that returns what was there.
  template <int kWidth, class Swap>
  NG_INLINE bool insert(int64_t new_row, const Key<kWidth>& key, uint64_t hash, Swap&& swap) const {
    const uint32_t entry = tag(hash) | static_cast<uint32_t>(new_row + 1);
    for (int64_t place = home(hash);; place = next(place)) {
      uint32_t slot = swap(slots + place, 0u, entry);
      if (slot == 0) return true;
      if (!holds(slot, key, hash)) continue;
      while (entry < slot) {
        const uint32_t seen = swap(slots + place, slot, entry);
        slot = seen == slot ? entry : seen;
      }
      return false;
    }
  }
};

}  // namespace numguard
