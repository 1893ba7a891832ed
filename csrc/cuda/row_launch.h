// Chooses where a row waits between the passes of its rule: in registers, in shared memory, or
// where it lies.
#pragma once

#include "cuda/held_rows.h"
#include "cuda/short_rows.h"
#include "cuda/streamed_rows.h"

namespace numguard::cuda {

// Rarer rules, and float64, get only the kernel that takes any row. That keeps the build short.
template <class T, class Rule>
constexpr bool kIsCommon = sizeof(T) < 8 && !kIsOtherNorm<Rule>;

// Registers are faster for whole packets, and for float32, whose exponentials they keep. But a
// thread has room for 16 numbers, which shorter rows leave empty.
inline bool is_better_tiled(const RowJob& job, const Tiling& tiling,
                            const std::optional<Holding>& holding) {
  const int64_t size = float_size(job.dtype), bytes = job.length * size;
  // Rows of whole sectors would meet in the same banks.
  if (job.length < kHeldNumbers) return tiling.across || bytes % 32 != 0;
  // A mean is never held, and where it can stream packets that is as fast.
  if (job.rule == RowRule::kMean && stream_rows(job).packed) return false;
  return !tiling.unpacked && (!holding || (size == 2 && !holding->packed));
}

template <class T, class Rule>
void launch_rule(const RowJob& job, char* scratch, const Launch& launch) {
  static_assert(Rule::kJoins <= kMostJoins);
  const RowOptions<Widened<T>> options(job);
  if constexpr (kIsCommon<T, Rule>) {
    const auto holding = kChoosy<Rule> ? std::nullopt : hold_rows(job);
    if constexpr (!std::is_same_v<Rule, Sum>) {
      const auto tiling = tile_short_rows(job);
      if (tiling && is_better_tiled(job, *tiling, holding))
        return start("short rows", short_rows<T, Rule>, tiling->tiles, kThreads, launch, job,
                     *tiling, options, launch.counts);
    }
    if constexpr (!kChoosy<Rule>) {
      if (holding)
        return start("held rows", held_rows<T, Rule>,
                     ceil_div(job.rows.count, holding->group.count()), kThreads, launch, job,
                     *holding, options, launch.counts);
    }
  }
  Streaming plan = stream_rows(job);
  const bool splits = plan.splits.size > 1;
  if (splits) plan.parts = scratch, plan.unfinished = scratch + plan.parts_bytes();
  for (; plan.pass <= (splits ? Rule::kJoins : 0); ++plan.pass) {
    start(splits ? "split rows" : "streamed rows", streamed_rows<T, Rule>, plan.blocks, kThreads,
          launch, job, plan, options, launch.counts);
  }
}

template <class T>
void launch_rows(const RowJob& job, char* scratch, const Launch& launch) {
  with_row_rule(job, [&](auto rule) { launch_rule<T, decltype(rule)>(job, scratch, launch); });
}

void launch_bfloat16_rows(const RowJob& job, char* scratch, const Launch& launch);

}  // namespace numguard::cuda
