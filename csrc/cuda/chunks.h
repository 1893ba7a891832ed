// Rows are copied in the widest chunks that their addresses allow.
#pragma once

#include "cuda/intrinsics.h"

namespace numguard::cuda {

// `low_bits` is every address, stride and length involved, ORed together.
inline int widest_chunk(int64_t low_bits) {
  low_bits |= 16;
  return static_cast<int>(low_bits & -low_bits);
}

template <class Body>
void with_chunk_type(int bytes, Body&& body) {
  if (bytes == 16) return body(Packet<uint32_t, 4>{});
  if (bytes == 8) return body(uint64_t{});
  if (bytes == 4) return body(uint32_t{});
  return bytes == 2 ? body(uint16_t{}) : body(uint8_t{});
}

// The chunk at `offset` in a row of fill values. A chunk may be narrower than one value.
template <class Chunk>
NG_DEVICE Chunk fill_chunk(const char* pattern, int64_t offset) {
  return at<Chunk>(pattern + (sizeof(Chunk) == 16 ? 0 : offset & 15));
}

}  // namespace numguard::cuda
