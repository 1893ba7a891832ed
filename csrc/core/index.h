// The rule for one index, and the job that all indexing ops reduce to: at each position, move one
// contiguous row between a place in the `table`, which the indices choose, and the `flat` tensor.
#pragma once

#include "core/dtype.h"
#include "core/ledger.h"
#include "core/loop.h"

namespace numguard {

constexpr int kMaxIndices = 4;

// A check has no table and no flat tensor. It keeps its mask and its sizes in their places.
enum IndexOperand {
  kTable,
  kFlat,
  kIndex,
  kIndexOperands = kIndex + kMaxIndices,
  kMask = kTable,
  kSizes = kFlat
};

// Note [Wide sums]
// A sum that is kept in 16 bits stops growing at 256 or 2,048 times its terms. So kWideSum adds
// 16-bit rows to a float32 twin of the table. Making a whole twin is a waste for a few writes:
// - On a GPU, kWiden first copies just the places that are written, and kNarrow rounds them back.
//   Both do the same however often an index repeats.
// - A CPU would pay for each fresh page of such a twin. There a kSum on the real table keeps the
//   rows that it has met in `FewSums`.
enum class Move : uint8_t {
  kCheck,
  kGather,
  kAssign,
  kSum,
  kMax,
  kMin,
  kProduct,
  kWideSum,
  kWiden,
  kNarrow,
};

NG_INLINE constexpr bool is_wide(Move move) { return move >= Move::kWideSum; }

struct IndexRule {
  bool wrap, clip, has_padding;
  int64_t padding;
};

struct Resolved {
  int64_t offset;  // within the table; to be used only if `moves`
  bool moves, bad;

  NG_INLINE bool genuine() const { return moves && !bad; }

  // No step can overflow, or leave an offset outside the table, whatever the value.
  NG_INLINE void include(int64_t value, int64_t size, int64_t stride, const IndexRule& rule) {
    const bool padded = rule.has_padding & (value == rule.padding);
    value += rule.wrap & (value < 0) ? size : 0;
    const bool inside = static_cast<uint64_t>(value) < static_cast<uint64_t>(size);
    const bool clipped = rule.clip & (size > 0);
    offset += (inside ? value : clipped & (value > 0) ? size - 1 : 0) * stride;
    moves &= (!padded) & (inside | clipped);
    bad |= !padded & !inside;
  }
};

// A hash table from a row's address to its sums. It has room for every position of its job.
struct FewSums {
  static constexpr int kSlotsPerPosition = 3;
  struct __attribute__((packed)) Slot {
    const char* row;  // null while the slot is free
    union {
      float sum;       // of a row of one number
      uint32_t entry;  // where in `sums` a longer row is, counted in rows
    };
  };
  Slot* slots;
  uint64_t capacity;
  float* sums;
  uint32_t entries;
  DType dtype;  // of the table

  NG_INLINE Slot* home(const char* row) const {
    return slots + multiply_high(reinterpret_cast<uintptr_t>(row) * 0x9e3779b97f4a7c15, capacity);
  }

  // The row's slot, or the free one that it is to take.
  NG_INLINE Slot& find(const char* row) const {
    Slot* slot = home(row);
    while (slot->row && slot->row != row) slot = slot + 1 == slots + capacity ? slots : slot + 1;
    return *slot;
  }
};

struct IndexJob {
  Move move;
  IndexRule rule;
  Loop<kIndexOperands> loop;
  char* data[kIndexOperands];
  int indices;
  bool is_int64[kMaxIndices];
  int64_t constant[kMaxIndices];  // for an index with no data, which is never the first
  int64_t size[kMaxIndices], table_stride[kMaxIndices];
  int64_t row_bytes;
  int item_size;   // of the real part, for a complex sum
  DType dtype;     // of the flat tensor
  int64_t weight;  // how many bad indices one bad position stands for; 0 if a check counts them
  int64_t
      counted;  // on a GPU, how many positions are counted. The rest meet the same indices again
  char *twin, *real_table;  // where each starts, for kWiden and kNarrow
  FewSums* few;
  alignas(16) char fill[16];  // the fill value, repeated

  NG_INLINE char* in_real_table(const char* in_twin) const {
    return real_table + ((in_twin - twin) >> 1);
  }

  NG_INLINE int64_t index(int k, int64_t offset) const {
    if (k > 0 && !data[kIndex + k]) return constant[k];
    const char* address = data[kIndex + k] + offset;
    return is_int64[k] ? at<int64_t>(address) : at<int32_t>(address);
  }

  // `offset` holds the loop's first N offsets.
  template <int N>
  NG_INLINE Resolved resolve(const int64_t (&offset)[N]) const {
    Resolved found{offset[kTable], true, false};
    NG_UNROLL
    for (int k = 0; k < N - kIndex; ++k) {
      if (k == 0 || k < indices)
        found.include(index(k, offset[kIndex + k]), size[k], table_stride[k], rule);
    }
    return found;
  }

  // `resolve` for a check, which may have a size for each element.
  template <int N>
  NG_INLINE Resolved examine(const int64_t (&offset)[N]) const {
    if (!data[kSizes]) return resolve(offset);
    Resolved found{0, true, false};
    const int64_t own_size = larger<int64_t>(at<int64_t>(data[kSizes] + offset[kSizes]), 0);
    found.include(index(0, offset[kIndex]), own_size, 0, rule);
    return found;
  }
};

// As in torch, a NaN wins a maximum or a minimum.
template <Move kMove, class T>
NG_INLINE T combine(T held, T given) {
  const auto a = widen(held), b = widen(given);
  if constexpr (kMove == Move::kSum) {
    return narrow<T>(static_cast<Widened<T>>(a + b));
  } else if constexpr (kMove == Move::kProduct) {
    return narrow<T>(static_cast<Widened<T>>(1u * a * b));  // or short integers would be signed
  } else {
    return (kMove == Move::kMax ? a < b : b < a) || b != b ? given : held;
  }
}

template <Move kValue>
struct MoveTag {
  static constexpr Move kMove = kValue;
};

// Calls `body(element, MoveTag)` for a job that reduces, or is wide. Integers are summed and
// multiplied unsigned, so they wrap.
template <class Body>
inline __attribute__((always_inline)) void with_reduction(Move move, DType dtype, Body&& body) {
  const auto typed = [&](auto ordered, auto summed) NG_LAMBDA {
    if constexpr (sizeof summed < sizeof widen(summed)) {
      if (move == Move::kWideSum) return body(summed, MoveTag<Move::kWideSum>{});
      if (move == Move::kWiden) return body(summed, MoveTag<Move::kWiden>{});
      if (move == Move::kNarrow) return body(summed, MoveTag<Move::kNarrow>{});
    } else {
      if (move == Move::kSum && dtype != DType::kBool) return body(summed, MoveTag<Move::kSum>{});
      if (move == Move::kProduct) return body(summed, MoveTag<Move::kProduct>{});
    }
    if (move == Move::kMin) return body(ordered, MoveTag<Move::kMin>{});
    body(ordered, MoveTag<Move::kMax>{});
  };
  switch (dtype) {
    case DType::kInt64:
      return typed(int64_t{}, uint64_t{});
    case DType::kInt32:
      return typed(int32_t{}, uint32_t{});
    case DType::kInt16:
      return typed(int16_t{}, uint16_t{});
    case DType::kInt8:
      return typed(int8_t{}, uint8_t{});
    case DType::kUInt8:
    case DType::kBool:
      return typed(uint8_t{}, uint8_t{});
    default:
      return with_float_type(dtype, [&](auto stored) NG_LAMBDA { typed(stored, stored); });
  }
}

}  // namespace numguard
