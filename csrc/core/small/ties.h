// Note [Ties] of numguard/reference/ties.py, for a square matrix of two or three rows, so that no
// GPU is asked whether there are any. The steps and their names are those of that file. A
// derivative of this gradient is taken there, so the two must move a tie alike.
#pragma once

#include "core/small/jacobi.h"

namespace numguard {

// A gradient in the basis of the vectors. The numerators and the terms are those of each pair.
template <class V, int N>
struct Couplings {
  V turns[N][N];                        // the vectors times their gradients, summed over the sets
  V skew[kPairs<N>], twist[kPairs<N>];  // the numerators of `together` and `apart`, doubled
  V together[kPairs<N>], apart[kPairs<N>], diagonal[N];
  V pulls[N];  // the largest gradient of each value's vectors
};

template <class V, int N, int kSets>
struct Ties {
  using C = Scalar<V>;
  static constexpr C kEps = kEpsilon<C>, kShare = sizeof(C) == 4 ? 0x1.6a09e6p-12 : 0x1p-26;
  static constexpr int kCount = kPairs<N>;

  // A little wider than anything that the other steps ask.
  NG_INLINE static Mask<V> may_have_any(const V* values) {
    const V reach = V(1100 * kEps) * unit_of(values);
    Mask<V> is_near = magnitude(values[1] - values[0]) <= reach;
    if constexpr (N == 3) is_near = is_near || magnitude(values[2] - values[1]) <= reach;
    return is_near;
  }

  // Moves tied values apart, and turns their vectors. Returns where there were any.
  NG_INLINE Mask<V> untie(Spectrum<V, N, kSets>& parts) {
    V sizes[N], blur[N];
    unit = unit_of(parts.values), unit = select(unit > V(0), unit, V(1));
    NG_EACH (i, N) sizes[i] = parts.values[i] / unit, blur[i] = magnitude(sizes[i]);
    NG_EACH (p, kCount) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      V overlap[kSets] = {};
      NG_EACH (set, kSets)
        NG_EACH (k, N) {
          overlap[set] = multiply_add(magnitude(parts.vectors[set][i][k]),
                                      magnitude(parts.vectors[set][j][k]), overlap[set]);
        }
      const V share =
          square_root(kSets == 1 ? overlap[0] : square_root(overlap[0] * overlap[kSets - 1]));
      blur[i] = multiply_add(share, magnitude(sizes[j]), blur[i]);
      blur[j] = multiply_add(share, magnitude(sizes[i]), blur[j]);
    }
    Mask<V> has_any;
    NG_EACH (p, kCount) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      const V alike = V(512 * kEps) * maximum(magnitude(sizes[i]), magnitude(sizes[j]));
      const V hidden = maximum(alike, V(8 * kEps) * (blur[i] + blur[j]));
      closeness[p] = keep_if(are_tied(sizes[i], sizes[j]),
                             select(magnitude(sizes[i] - sizes[j]) <= hidden, V(2), V(1)));
      has_any = p == 0 ? dropped(p) : has_any || dropped(p);
    }
    part_values(sizes, has_any, parts.values), turn_vectors(parts);
    return has_any;
  }

  // Mends the terms of `by` between near values. `values` are those that `untie` left.
  NG_INLINE void pull_back(const V* values, Couplings<V, N>& by) const {
    V sizes[N], slopes[N], steepest[N], most[N], members[N];
    count_members(members);
    NG_EACH (i, N) {
      sizes[i] = values[i] / unit, slopes[i] = by.diagonal[i] * unit;
      steepest[i] = magnitude(slopes[i]);
    }
    NG_EACH (p, kCount) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      steepest[i] = maximum(steepest[i], keep_if(dropped(p), magnitude(slopes[j])));
      steepest[j] = maximum(steepest[j], keep_if(dropped(p), magnitude(slopes[i])));
    }
    NG_EACH (i, N) most[i] = steepest[i] * members[i] * V(1 / kShare);

    V together[kCount], apart[kCount];
    Mask<V> weighs;
    NG_EACH (p, kCount) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      const V gap = sizes[j] - sizes[i], noise = V(8 * kEps) * (by.pulls[i] + by.pulls[j]);
      const V skew = V(0.5) * by.skew[p], spread = by.turns[j][j] - by.turns[i][i];
      const Mask<V> differ = !(slopes[i] == slopes[j]), is_near = magnitude(gap) <= V(512 * kEps);
      const Mask<V> is_weighed =
          (((dropped(p) || is_near) && differ) || (dropped(p) && !equal(p))) && noise > V(0);
      weighs = p == 0 ? is_weighed : weighs || is_weighed;

      const V estimate = keep_if(magnitude(spread) > noise, (slopes[j] - slopes[i]) / spread) *
                         (V(0.5) * (by.turns[i][j] + by.turns[j][i]));
      const Mask<V> is_swamped = noise > V(16) * magnitude(gap) * (steepest[i] + steepest[j]);
      const V doubt = select(is_swamped, noise, V(0.125) * noise);
      const V term = select(is_near && magnitude(skew - estimate * gap) <= doubt, estimate,
                            keep_if(!(gap == V(0)), skew / gap));
      const Mask<V> is_wild = magnitude(gap) <= V(8 * kEps) && magnitude(term) > most[i] + most[j];
      together[p] = keep_if(!(equal(p) && (!differ || is_wild)), term) / unit;
      if constexpr (kSets == 2) {
        const V twist = V(0.5) * by.twist[p], sum = sizes[i] + sizes[j];
        const Mask<V> is_smooth =
            magnitude(twist) > noise && magnitude(twist) <= (most[i] + most[j]) * sum;
        by.apart[p] = keep_if(!are_tied(sum, V(0)), by.apart[p]);
        apart[p] = keep_if(sum > V(0) && (is_smooth || !are_tied(sum, V(0))), twist / sum) / unit;
      }
    }
    // Where the loss ignores the tie, its pair is left out. That still passes on an incoming NaN.
    weighs = weighs && probe_of<kCount>(by.skew) + probe_of<N>(by.diagonal) == V(0);
    even_out(by.diagonal, !weighs);
    NG_EACH (p, kCount) {
      const V unturned =
          turn(p, members) * (by.diagonal[first_of_pair(p)] - by.diagonal[second_of_pair(p)]);
      const V own = select(dropped(p), multiply_add(by.skew[p], V(0), unturned), by.together[p]);
      by.together[p] = select(weighs, together[p], own);
      if constexpr (kSets == 2) by.apart[p] = select(weighs, apart[p], by.apart[p]);
    }
  }

 private:
  V unit, closeness[kCount];  // a number, since a GPU has few registers for flags

  NG_INLINE Mask<V> dropped(int pair) const { return closeness[pair] > V(0); }
  NG_INLINE Mask<V> equal(int pair) const { return closeness[pair] > V(1); }

  // The angle between a pair's vectors and their old places.
  NG_INLINE V turn(int pair, const V* members) const {
    const V angle = select(largest_magnitude<N>(members) > V(2), V(C(0.5773502691896258) * kShare),
                           V(C(0.7071067811865476) * kShare));
    return keep_if(equal(pair), pair == 2 ? angle * V(1.236068f) : angle);
  }

  NG_INLINE static V unit_of(const V* values) {
    return maximum(magnitude(values[0]), magnitude(values[N - 1]));
  }

  // In units of the largest value.
  NG_INLINE static Mask<V> are_tied(V a, V b) {
    return magnitude(a - b) <= V(kEps) * (V(512) * maximum(magnitude(a), magnitude(b)) + V(8));
  }

  // How many values each one equals, itself included.
  NG_INLINE void count_members(V* members) const {
    NG_EACH (i, N) members[i] = V(1);
    NG_EACH (p, kCount) {
      V &first = members[first_of_pair(p)], &second = members[second_of_pair(p)];
      first = first + keep_if(equal(p), V(1)), second = second + keep_if(equal(p), V(1));
    }
  }

  NG_INLINE void part_values(const V* sizes, Mask<V> has_any, V* values) const {
    const auto place = [](int k) NG_LAMBDA { return kSets == 1 ? k : N - 1 - k; };
    V up[N], down[N], gaps[N - 1];
    up[0] = sizes[place(0)];
    NG_EACH (k, N - 1) {
      const V next = sizes[place(k + 1)];
      const Mask<V> are_zero = sizes[place(k)] == V(0) && next == V(0);
      up[k + 1] = maximum(next, up[k] + keep_if(are_zero, V(kEps * kEps)));
    }
    NG_EACH (k, N - 1) {
      const V gap = up[k + 1] - up[k];
      const V step = maximum(magnitude(up[k]), magnitude(up[k + 1])) * V(kShare);
      const Mask<V> is_tied =
          dropped(place(k) + place(k + 1) - 1) || gap * V(kShare) <= V(512 * kEps) * step;
      gaps[k] = select(is_tied, step, select(gap < V(0.5) * step, gap, V(0.5) * step));
    }
    NG_EACH (k, N) down[k] = -up[k];
    NG_EACH (k, N - 1) {
      const int back = N - 2 - k;
      up[k + 1] = maximum(up[k + 1], up[k] + gaps[k]);
      down[back] = maximum(down[back], down[back + 1] + gaps[back]);
    }
    const V largest(range_of<C>(DType::kFloat64).largest);
    NG_EACH (k, N) {
      const V moved = V(0.5) * (up[k] - down[k]), value = moved * unit;
      values[place(k)] =
          select(has_any && !(moved == sizes[place(k)]),
                 select(is_finite(value), value, with_sign(largest, value)), values[place(k)]);
    }
  }

  NG_INLINE void turn_vectors(Spectrum<V, N, kSets>& parts) const {
    V members[N], first[N][N], whole[N][N];
    count_members(members);
    NG_EACH (p, kCount) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      first[i][j] = turn(p, members), first[j][i] = -first[i][j];
    }
    NG_EACH (i, N)
      NG_EACH (j, N) {
        whole[i][j] = i == j ? V(0) : first[i][j];
        NG_EACH (k, N) {
          if (k != i && k != j)
            whole[i][j] = multiply_add(V(0.5) * first[i][k], first[k][j], whole[i][j]);
        }
      }
    NG_EACH (set, kSets)
      NG_EACH (k, N) {
        V change[N] = {};
        NG_EACH (j, N)
          NG_EACH (i, N) {
            change[j] = multiply_add(parts.vectors[set][i][k], whole[i][j], change[j]);
          }
        NG_EACH (j, N) parts.vectors[set][j][k] = parts.vectors[set][j][k] + change[j];
      }
  }

  // Undoes the move in the gradient of a loss that treats equal values alike.
  NG_INLINE void even_out(V* by_values, Mask<V> applies) const {
    V sums[N] = {}, counts[N];
    NG_EACH (i, N) counts[i] = V(1);
    NG_EACH (p, kCount) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      const V difference = by_values[j] - by_values[i];
      const Mask<V> is_alike =
          applies && equal(p) &&
          magnitude(difference) <= V(16 * kShare) * magnitude(by_values[i] + by_values[j]);
      const V share = keep_if(is_alike, difference), one = keep_if(is_alike, V(1));
      sums[i] = sums[i] + share, counts[i] = counts[i] + one;
      sums[j] = sums[j] - share, counts[j] = counts[j] + one;
    }
    NG_EACH (i, N) {
      by_values[i] =
          multiply_add(sums[i], select(counts[i] > V(2), V(C(1) / 3), V(0.5)), by_values[i]);
    }
  }
};

}  // namespace numguard
