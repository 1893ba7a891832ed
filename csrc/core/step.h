// A guarded optimizer step: one rank's findings, and the decision that follows from all ranks'.
// numguard/training/guard/verdict.py is the reference.
#pragma once

#include "core/scan.h"

namespace numguard {

// Of the table of findings, which has a row for each rank. It is stored, so new columns go last.
enum Column {
  kBadLoss,
  kBadGradient,
  kBadBuffer,
  kIdle,
  kHeadroom,
  kBadState,
  kDeferredFault,
  kPersistent,
  kLossSpike,
  kNormSpike,
  kLossScale,
  kLossLevel,
  kNormLevel,
  kZeroedRows,
  kHuge,
  kReplay,
  kLossExcused,
  kAlone,
  kColumns
};

// Below this a loss scale has no finite reciprocal, or hardly any digits.
constexpr float kSmallestScale = 0x1p-126f;

// What the kernels leave for the optimizer, the scaler and the clipping.
struct StepOutcome {
  float skip, lowers_scale;
  double clip_factor;
};

struct StepSums {
  NormSum squares;  // of the gradients
  double level;     // the sum of the means of the loss terms

  NG_INLINE void add(const StepSums& other) {
    squares.add(Order::kTwo, other.squares), level += other.level;
  }
};

// A buffer that holds zeros, and nothing else but -inf, is a mask and no fault.
struct Contents {
  bool has_zero, has_other;

  NG_INLINE void add(double number) {
    has_zero |= number == 0, has_other |= number != 0 && number != -kInfinity;
  }
  NG_INLINE bool is_mask() const { return has_zero && !has_other; }
};

// Its list holds the loss terms, the buffers, the gradients and those to unscale, in that order.
struct CheckJob {
  int first_buffer, first_gradient, first_scaled, places;
  unsigned raised;     // a bit for each column that the host has found already
  const float* scale;  // that the gradients carry, or null
  float min_scale;
  bool finds_spikes, measures_norm;
  double level_on_host;
  float loss_limit, norm_limit;
  Clipping clipping;  // its `norm` is null if there is none to do
  float* row;         // this rank's, all zeros
  bool* huge;         // for each place, whether it has reached its ceiling; all false
  StepOutcome* outcome;

  // Rounded as the scaler rounds it.
  NG_INLINE double inverse_scale() const { return static_cast<float>(1 / double{*scale}); }

  NG_INLINE bool is_buffer(int place) const {
    return place >= first_buffer && place < first_gradient;
  }

  NG_INLINE void note_fault(int place) const {
    row[place < first_buffer ? kBadLoss : is_buffer(place) ? kBadBuffer : kBadGradient] = 1;
    huge[place] = false;  // NaN and inf reach every ceiling
  }

  // After any `note_fault` of this place.
  NG_INLINE void note_if_huge(int place) const {
    if (huge[place]) row[kHuge] = 1;
  }

  NG_INLINE void conclude(const StepSums& sums) const {
    for (int column = 0; column < kColumns; ++column) {
      if (raised >> column & 1) row[column] = 1;
    }
    if (scale) {
      row[kLossScale] = *scale, row[kHeadroom] = *scale > min_scale;
      if (*scale < kSmallestScale) row[kBadGradient] = 1;
    }
    const double norm = sums.squares.norm(Order::kTwo);
    if (clipping.norm) outcome->clip_factor = clipping.finish(sums.squares, Order::kTwo);
    if (!finds_spikes) return;
    row[kLossLevel] = sums.level + level_on_host, row[kNormLevel] = norm;
    row[kLossSpike] = !row[kBadLoss] && row[kLossLevel] > loss_limit;
    row[kNormSpike] = row[kNormLevel] > norm_limit;
  }
};

struct Decision {
  bool skip, back_off, roll_back, lowers_scale;

  // `raised` has a bit for each column that any rank has set.
  NG_INLINE explicit Decision(unsigned raised) {
    // A rank that decides alone goes by what its replicas know too.
    constexpr unsigned kOwn =
        1u << kBadLoss | 1u << kBadBuffer | 1u << kReplay | 1u << kLossSpike | 1u << kNormSpike;
    const unsigned own = raised >> kAlone & 1 ? raised & kOwn : 0, shared = raised ^ own;
    const auto has = [shared](Column column) -> bool { return shared >> column & 1; };
    const bool bad_gradient = has(kBadGradient) || has(kHuge);
    const bool bad_loss = has(kBadLoss) && (bad_gradient || !has(kLossExcused));
    const bool is_void = has(kReplay) || has(kBadState);
    const bool beyond_scaling =
        bad_loss || is_void || has(kBadBuffer) || has(kIdle) || has(kDeferredFault);
    skip = beyond_scaling || bad_gradient || has(kLossSpike) || has(kNormSpike);
    back_off = has(kBadGradient) && !is_void && (!bad_loss || has(kPersistent));
    lowers_scale = back_off && has(kHeadroom);
    roll_back = skip && (beyond_scaling || !lowers_scale || own >> kBadLoss & 1);
    roll_back |= own >> kBadBuffer & 1;
  }
};

// A buffer's memory, and that of its copy from the last good step.
struct BufferPair {
  char *live, *good;
  int64_t bytes;
};

struct SettleJob {
  const float* table;
  int ranks;
  StepOutcome* outcome;
  float* scale;  // null if it is not ours to move
  int32_t* good_steps;
  double growth, backoff;
  int32_t growth_interval;
  float min_scale;

  NG_INLINE unsigned raised_by(int rank) const {
    unsigned raised = 0;
    for (int column = 0; column < kColumns; ++column)
      raised |= unsigned{table[rank * kColumns + column] != 0} << column;
    return raised;
  }

  NG_INLINE void conclude(const Decision& decision) const {
    outcome->skip = decision.skip, outcome->lowers_scale = decision.lowers_scale;
    if (!scale) return;
    if (decision.back_off) {
      // A scale that has collapsed can only have been loaded, and starts afresh.
      const float lowered = *scale < kSmallestScale ? 1 : static_cast<float>(*scale * backoff);
      *scale = larger(lowered, min_scale), *good_steps = 0;
    } else if (!decision.skip && ++*good_steps == growth_interval) {
      const float grown = *scale * growth;
      *scale = is_finite(grown) ? grown : *scale, *good_steps = 0;
    }
  }
};

}  // namespace numguard
