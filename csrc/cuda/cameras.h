// What the two kinds of camera kernel share.
#pragma once

#include "cuda/block.h"

namespace numguard::cuda {

// Half of a scene may be out of view, so a bad point notes its position once, whatever the reason.
struct PointTally : Tally {
  bool is_real = true;

  NG_DEVICE void add(Reason reason, bool happened) { count[reason] += happened; }

  NG_DEVICE friend Blame<bool, PointTally> blame(bool bad, PointTally& tally) {
    bad &= tally.is_real;
    if (bad) tally.first = larger<Counter>(tally.first, kLastIndex - tally.position);
    return {bad, tally};
  }
};

// Takes any job.
void launch_one_by_one(const ProjectJob& job, char* scratch, const Launch& launch);

}  // namespace numguard::cuda
