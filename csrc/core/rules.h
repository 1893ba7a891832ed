// Every rule. One listed here gets its CPU loops, CUDA kernels and binding.
#pragma once

#include "core/div.h"
#include "core/exponential.h"
#include "core/norm.h"
#include "core/procrustes.h"
#include "core/rotation.h"
#include "core/rule_list.h"
#include "core/singular.h"
#include "core/softmax.h"
#include "core/statistics.h"
#include "core/to_index.h"

namespace numguard {

using Rules = RuleList<Div, Sqrt, Log, InverseSine<true>, InverseSine<false>, Pow, Atan2, ToIndex,
                       Exp, Logit>;

// Rules of one name differ in the width of their input.
using FixedRules =
    RuleList<ShortNorm<false, 2>, ShortNorm<false, 3>, ShortNorm<false, 4>, ShortNorm<true, 2>,
             ShortNorm<true, 3>, ShortNorm<true, 4>, AxisAngleToMatrix, MatrixToAxisAngle,
             QuaternionToMatrix, MatrixToQuaternion, RotationAngle<BetweenMatrices>,
             RotationAngle<BetweenQuaternions>, Procrustes>;

// Calls `body(rule)` with the rule of a job along one dimension.
template <class Body>
inline __attribute__((always_inline)) void with_row_rule(const RowJob& job, Body&& body) {
  const auto either = [&](auto forward, auto backward)
                          NG_LAMBDA { job.backward ? body(backward) : body(forward); };
  if (job.rule == RowRule::kSum) return body(Sum{});
  if (job.rule == RowRule::kSoftmax) return either(Softmax<false>{}, Softmax<true>{});
  if (job.rule == RowRule::kLogSumExp) return either(LogSumExp<false>{}, LogSumExp<true>{});
  if (job.rule == RowRule::kMean) return either(Mean<false>{}, Mean<true>{});
  if (!job.is_norm()) return either(Spread<false>{}, Spread<true>{});
  if (job.order != 2) return either(OtherNorm<false>{}, OtherNorm<true>{});
  if (job.rule == RowRule::kNorm)
    return either(EuclideanNorm<false, false>{}, EuclideanNorm<false, true>{});
  either(EuclideanNorm<true, false>{}, EuclideanNorm<true, true>{});
}

}  // namespace numguard
