// Every elementwise rule. One listed here gets its CPU loops, CUDA kernels and binding.
#pragma once

#include "core/div.h"
#include "core/singular.h"
#include "core/to_index.h"

namespace numguard {

template <class... Rule>
struct RuleList {
  // Calls `body(rule, place)` for each rule.
  template <class Body>
  inline __attribute__((always_inline)) static void for_each(Body&& body) {
    int place = 0;
    (body(Rule{}, place++), ...);
  }
};

using Rules = RuleList<Div, Sqrt, Log, InverseSine<true>, InverseSine<false>, Pow, Atan2, ToIndex>;

}  // namespace numguard
