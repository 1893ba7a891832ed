// Copying, filling and prefetching rows of any length.
#pragma once

#include "cpu/isa/access.h"

namespace numguard::cpu::NG_ISA {

// Covers a row of kSize to 2 * kSize bytes with two moves, which may overlap.
template <int kSize>
NG_INLINE void copy_both_ends(char* to, const char* from, int64_t bytes) {
  memcpy(to, from, kSize);
  memcpy(to + bytes - kSize, from + bytes - kSize, kSize);
}

// Short rows are too short to pay for a call to memcpy.
NG_INLINE void copy_row(char* to, const char* from, int64_t bytes) {
  if (bytes > 1024) {
    memcpy(to, from, bytes);
  } else if (bytes >= 32) {
    for (int64_t i = 0; i + 32 < bytes; i += 32)
      store_vector(to + i, load_vector<Vector<char, 32>>(from + i));
    store_vector(to + bytes - 32, load_vector<Vector<char, 32>>(from + bytes - 32));
  } else if (bytes >= 16) {
    copy_both_ends<16>(to, from, bytes);
  } else if (bytes >= 8) {
    copy_both_ends<8>(to, from, bytes);
  } else if (bytes >= 4) {
    copy_both_ends<4>(to, from, bytes);
  } else {
    for (int64_t i = 0; i < bytes; ++i) to[i] = from[i];
  }
}

// A row of fill values to copy from, so that choosing it over a real row needs no branch.
struct FillRow {
  static constexpr int64_t kSize = 1024;
  char bytes[kSize];

  FillRow(const char* pattern, int64_t row_bytes) {
    for (int64_t i = 0; i < smaller(kSize, row_bytes); i += 16) memcpy(bytes + i, pattern, 16);
  }

  // A null `from` fills.
  NG_INLINE void copy(char* to, const char* from, int64_t row_bytes) const {
    if (NG_LIKELY(row_bytes <= kSize) || from) return copy_row(to, from ? from : bytes, row_bytes);
    for (int64_t i = 0; i < row_bytes; i += kSize)
      memcpy(to + i, bytes, smaller(kSize, row_bytes - i));
  }
};

NG_INLINE void prefetch_row(const char* row, int64_t bytes) {
  // The hardware follows a longer row by itself.
  const int64_t reach = smaller<int64_t>(bytes, 256);
  for (int64_t i = 0; i < reach; i += 64) prefetch(row, i);
  prefetch(row, reach - 1);
}

}  // namespace numguard::cpu::NG_ISA
