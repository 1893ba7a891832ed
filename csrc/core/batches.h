// A batch of matrices, and the threads that take one of them.
//
// A `Team` has `row`, `rows`, `column` and `columns`, which say where a thread starts and how far
// it steps in a matrix, and `rank()` and `size` for the same in a vector. It has `leads()`, and
// over its threads `any(flag)`, `sum(number)` and `largest(number)`, each of which waits for them
// all.
#pragma once

#include "core/lanes.h"

namespace numguard {

enum class Triangle : uint8_t { kBoth, kLower, kUpper };

// One matrix for each item of a batch, with strides in bytes. Null `data` has no numbers.
struct Matrices {
  char* data;
  int64_t stride, rows, columns, row_step, column_step;
  Triangle read;

  template <class C>
  NG_INLINE C& at(int64_t item, int64_t row, int64_t column) const {
    return numguard::at<C>(data + item * stride + row * row_step + column * column_step);
  }

  template <class C, class Team, class Body>
  NG_INLINE void for_each(int64_t item, const Team& team, Body&& body) const {
    // The whole team shares a lone row, such as a packed decomposition.
    const bool is_lone = rows == 1;
    const int first = is_lone ? team.rank() : team.column,
              step = is_lone ? team.size : team.columns;
    NG_NO_UNROLL
    for (int64_t row = is_lone ? 0 : team.row; row < rows; row += team.rows) {
      const int64_t end = read == Triangle::kLower ? row + 1 : columns;
      int64_t column = (read == Triangle::kUpper ? row : 0) + first;
      if constexpr (Team::size > 1) {  // one block must keep many loads in flight
        constexpr int kRun = 8;
        NG_NO_UNROLL
        for (; column + (kRun - 1) * step < end; column += kRun * step) {
          NG_UNROLL
          for (int i = 0; i < kRun; ++i)
            body(at<C>(item, row, column + i * step), row, column + i * step);
        }
      }
      NG_NO_UNROLL
      for (; column < end; column += step) body(at<C>(item, row, column), row, column);
    }
  }

  template <class C, class Team>
  NG_INLINE bool are_finite(int64_t item, const Team& team) const {
    int bad = 0;
    if (Team::size == 1 && read == Triangle::kBoth && column_step == sizeof(C) &&
        row_step == columns * column_step) {  // one run, which a CPU takes in packs
      const C* const numbers = &at<C>(item, 0, 0);
      for (int64_t i = 0; i < rows * columns; ++i) bad |= !is_finite(numbers[i]);
    } else {
      for_each<C>(item, team, [&](C x, int64_t, int64_t) NG_LAMBDA { bad |= !is_finite(x); });
    }
    return !team.any(bad);
  }
};

struct OneThread {
  static constexpr int row = 0, rows = 1, column = 0, columns = 1, size = 1;

  NG_INLINE static int rank() { return 0; }
  NG_INLINE static bool leads() { return true; }
  NG_INLINE static bool any(bool flag) { return flag; }
  template <class C>
  NG_INLINE static C sum(C number) {
    return number;
  }
  template <class C>
  NG_INLINE static C largest(C number) {
    return number;
  }
};

}  // namespace numguard
