// From views to the job of a rule of a fixed width.
#pragma once

#include <string_view>

#include "bindings/target.h"

namespace numguard::bindings {

struct FixedRule {
  int place = -1, inputs = 0;
  Width in, out;
};

// The rule of this name for inputs whose last dimension has this size. Its place is -1 if none.
FixedRule find_fixed_rule(std::string_view name, int64_t size);

struct FixedPlan {
  FixedJob job = {};
  Plan<kElementwiseOperands> rows;

  FixedPlan(int rule, bool backward, bool gradient_wanted, DType dtype, double eps = 0) {
    job.rule = rule, job.backward = backward, job.gradient_wanted = gradient_wanted;
    job.dtype = dtype, job.eps = eps;
  }

  // The last `dims` dimensions of the view are a row.
  void attach(int k, View view, int dims);
  void run(Target& target, bool in_memory_order);
};

}  // namespace numguard::bindings
