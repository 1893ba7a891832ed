// A batch of matrices, and the threads that take one of them.
//
// A `Team` has `size` threads, each with its `rank`, or is a lone thread if `kIsOne`. Unless it
// `is_whole` it spans several blocks, and then these calls span only one. Each waits for the
// others.
//   any(flag), sum(number)
//   share(value, is_own, turn)  gives all threads one thread's value. `turn` counts the calls
//   sum_lanes(number)           sums over a run of `lanes` threads
#pragma once

#include "core/lanes.h"

namespace numguard {

struct OneThread {
  static constexpr bool kIsOne = true, is_whole = true;
  static constexpr int rank = 0, size = 1, lanes = 1;

  NG_INLINE static bool any(bool flag) { return flag; }
  template <class C>
  NG_INLINE static C sum(C number) {
    return number;
  }
  template <class T>
  NG_INLINE static T share(T value, bool, int) {
    return value;
  }
  template <class C>
  NG_INLINE static C sum_lanes(C number) {
    return number;
  }
};

// Calls `use(next())` while `has_more()`. A GPU must keep many loads in flight, so it takes a run
// of them before it uses the first. Past the end, `next` gives something that `use` ignores.
template <int kRun, class HasMore, class Next, class Use>
NG_INLINE void in_runs(HasMore&& has_more, Next&& next, Use&& use) {
  NG_NO_UNROLL
  while (has_more()) {
    decltype(next()) held[kRun];
    NG_UNROLL
    for (int i = 0; i < kRun; ++i) held[i] = next();
    NG_UNROLL
    for (int i = 0; i < kRun; ++i) use(held[i]);
  }
}

// The same for `read(i)`, from `first` up to `end`. Past the end, `use` gets zeros.
template <int kRun, class Index, class Read, class Use>
NG_INLINE void in_runs(Index first, Index end, int step, Read&& read, Use&& use) {
  using Held = decltype(read(first));
  const auto next = [&]() NG_LAMBDA {
    const Held held = kRun == 1 || first < end ? read(first) : Held{};
    return first += step, held;
  };
  in_runs<kRun>([&]() NG_LAMBDA { return first < end; }, next, use);
}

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

  NG_INLINE Matrices transposed() const {
    const Triangle other = read == Triangle::kLower ? Triangle::kUpper : Triangle::kLower;
    return {
        data, stride, columns, rows, column_step, row_step, read == Triangle::kBoth ? read : other};
  }

  // Whether the first row leads on through all the numbers.
  NG_INLINE bool is_one_line() const {
    return read == Triangle::kBoth && (rows == 1 || row_step == columns * column_step);
  }

  // Calls `use(get(row, column))` for this thread's places, and maybe `use` with zeros. Threads
  // take places in turn, so a thread has the same ones in all matrices of one shape.
  template <int kRun, class Team, class Get, class Use>
  NG_INLINE void walk(const Team& team, bool as_one_line, Get&& get, Use&& use) const {
    if constexpr (Team::kIsOne) {
      NG_NO_UNROLL
      for (int64_t row = 0; row < rows; ++row) {
        const int64_t end = read == Triangle::kLower ? row + 1 : columns;
        NG_NO_UNROLL
        for (int64_t column = read == Triangle::kUpper ? row : 0; column < end; ++column)
          use(get(row, column));
      }
    } else if (as_one_line) {
      const auto along = [&](int64_t place) NG_LAMBDA { return get(0, place); };
      in_runs<kRun>(int64_t{team.rank}, rows * columns, team.size, along, use);
    } else {
      using Held = decltype(get(0, 0));
      const unsigned width = smaller<int64_t>(columns, team.size + 1);  // divides in 32 bits
      const int down = team.size / width, across = team.size % width;
      int64_t row = team.rank / width, column = team.rank % width;
      const auto next = [&]() NG_LAMBDA {
        const bool is_skipped = read == (column > row ? Triangle::kLower : Triangle::kUpper);
        const Held held = row < rows && (column == row || !is_skipped) ? get(row, column) : Held{};
        row += down, column += across;
        if (column >= columns) column -= columns, ++row;
        return held;
      };
      in_runs<kRun>([&]() NG_LAMBDA { return row < rows; }, next, use);
    }
  }

  template <class C, class Team, class Body>
  NG_INLINE void for_each(int64_t item, const Team& team, Body&& body) const {
    const auto find = [&](int64_t row, int64_t column)
                          NG_LAMBDA { return &at<C>(item, row, column); };
    walk<1>(team, false, find, [&](C* x) NG_LAMBDA {
      if (Team::kIsOne || x) body(*x);
    });
  }

  // Of this thread's places.
  template <class C, class Team>
  NG_INLINE bool has_nonfinite(int64_t item, const Team& team) const {
    int bad = 0;
    if (Team::kIsOne && column_step == sizeof(C) && is_one_line()) {  // a CPU takes it in packs
      const C* const numbers = &at<C>(item, 0, 0);
      for (int64_t i = 0; i < rows * columns; ++i) bad |= !is_finite(numbers[i]);
    } else {
      const auto get = [&](int64_t row, int64_t column)
                           NG_LAMBDA { return at<C>(item, row, column); };
      walk<8>(team, is_one_line(), get, [&](C x) NG_LAMBDA { bad |= !is_finite(x); });
    }
    return bad;
  }
};

}  // namespace numguard
