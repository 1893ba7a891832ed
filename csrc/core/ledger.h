// The layout of the counts that kernels report.
#pragma once

#include "core/platform.h"

namespace numguard {

// The order is that of REASONS in numguard/reasons.py.
enum Reason {
  kNonfiniteInput,
  kZeroDenominator,
  kOverflow,
  kDomain,
  kBehindCamera,
  kFoldBack,
  kOutOfBounds,
  kMissingKey,
  kSaturatedGradient,
  kReasons,
};

// How many labels a GPU counts apart. Later ones share slot 0.
constexpr int kLedgerSlots = 1024;

// A first position is kept as this less the position, so that zeros mean "clean" and results join
// by their maximum.
constexpr int64_t kLastIndex = INT64_MAX;

struct Counts {
  int64_t of[kReasons] = {};
  int64_t first = 0;

  NG_INLINE void add(Reason reason, int64_t count) { of[reason] += count; }
  NG_INLINE void note(int64_t position) { first = larger(first, kLastIndex - position); }
  NG_INLINE int64_t first_position() const { return kLastIndex - first; }

  NG_INLINE void join(const Counts& other) {
    for (int reason = 0; reason < kReasons; ++reason) of[reason] += other.of[reason];
    first = larger(first, other.first);
  }

  NG_INLINE int64_t total() const {
    int64_t total = 0;
    for (const int64_t count : of) total += count;
    return total;
  }
};

}  // namespace numguard
