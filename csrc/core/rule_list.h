// A list of rules as types, in which a job names one by its place.
#pragma once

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

}  // namespace numguard
