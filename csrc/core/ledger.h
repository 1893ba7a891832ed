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

struct Counts {
  int64_t of[kReasons] = {};

  NG_INLINE void add(Reason reason, int64_t count) { of[reason] += count; }
};

}  // namespace numguard
