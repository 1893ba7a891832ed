// The results are in torch's order: the eigenvalues and their vectors, or U, S and V's transpose.
#pragma once

#include "core/small/ties.h"

namespace numguard {

template <int N, int kSets>
struct SmallDecomposition {
  static constexpr bool kIsSvd = kSets == 2;
  static constexpr const char* kName = kIsSvd ? "svd" : "eigh";
  static constexpr int kSize = N, kInputs = 1, kOperands = 2 + kSets;
  NG_INLINE static constexpr Width width(int k) { return {k == kSets ? 1 : 2, N}; }

  template <class V, class Tally>
  NG_INLINE static SmallOutcome<V> apply(V* row, const SmallOptions& options, Tally& tally) {
    std::conditional_t<kIsSvd, SingularVectors<V, N>, Eigenvectors<V, N>> parts(row);
    const Mask<V> genuine = parts.probe + probe_of<N>(parts.values) == V(0);
    V unmoved[N];
    NG_EACH (i, N) unmoved[i] = parts.values[i];
    Ties<V, N, kSets> ties{};
    const bool is_near = options.parts_ties && any(genuine && ties.may_have_any(unmoved));
    if (is_near) {
      const Mask<V> has_ties = ties.untie(parts);
      if (!options.backward) tally.add(kDomain, genuine && has_ties);
    }
    if (options.backward) {
      Couplings<V, N> by;
      couple(row, parts, unmoved, by);
      if (is_near) ties.pull_back(parts.values, by);
      leave_basis(by, parts, row);
    } else {
      NG_EACH (i, N) row[kValues + i] = parts.values[i];
      NG_EACH (set, kSets)
        NG_EACH (i, N)
          NG_EACH (k, N) row[place(set, i, k)] = parts.vectors[set][i][k];
      if (!NG_LIKELY(all(genuine)))
        blame(!genuine, tally).when(!(parts.probe == V(0)), kNonfiniteInput).otherwise(kOverflow);
    }
    return {genuine, genuine};
  }

 private:
  static constexpr int kValues = kSets * N * N;

  // Of entry k of vector i.
  NG_INLINE static constexpr int place(int set, int i, int k) {
    return set == 1 ? kValues + N + i * N + k : (kIsSvd ? N * N : kValues + N) + k * N + i;
  }

  // The terms as they are away from a tie. Halves keep a sum of two values in range.
  template <class V>
  NG_INLINE static void couple(const V* row, const Spectrum<V, N, kSets>& parts, const V* values,
                               Couplings<V, N>& by) {
    V turns[kSets][N][N];
    NG_EACH (j, N) {
      by.diagonal[j] = row[kValues + j], by.pulls[j] = V(0);
      NG_EACH (set, kSets) {
        V incoming[N];
        NG_EACH (k, N) incoming[k] = row[place(set, j, k)];
        NG_EACH (i, N) turns[set][i][j] = fused_dot<N>(parts.vectors[set][i], incoming);
        by.pulls[j] = by.pulls[j] + largest_magnitude<N>(incoming);
      }
      NG_EACH (i, N)
        by.turns[i][j] = kIsSvd ? turns[0][i][j] + turns[kSets - 1][i][j] : turns[0][i][j];
    }
    NG_EACH (p, kPairs<N>) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      const V first = V(0.5) * values[i], second = V(0.5) * values[j];
      by.skew[p] = by.turns[i][j] - by.turns[j][i];
      by.together[p] = V(0.25) * by.skew[p] / (second - first);
      if constexpr (kIsSvd) {
        by.twist[p] = (turns[0][i][j] - turns[0][j][i]) - (turns[1][i][j] - turns[1][j][i]);
        by.apart[p] = V(0.25) * by.twist[p] / (second + first);
      }
    }
  }

  template <class V>
  NG_INLINE static void leave_basis(const Couplings<V, N>& by, const Spectrum<V, N, kSets>& parts,
                                    V* by_matrix) {
    V inner[N][N];
    NG_EACH (i, N) inner[i][i] = by.diagonal[i];
    NG_EACH (p, kPairs<N>) {
      const int i = first_of_pair(p), j = second_of_pair(p);
      inner[i][j] = kIsSvd ? by.together[p] + by.apart[p] : by.together[p];
      inner[j][i] = kIsSvd ? by.together[p] - by.apart[p] : by.together[p];
    }
    NG_EACH (column, N) {
      V right[N], half[N];
      NG_EACH (j, N) right[j] = parts.vectors[kSets - 1][j][column];
      NG_EACH (i, N) half[i] = fused_dot<N>(inner[i], right);
      NG_EACH (k, N) {
        V left[N];
        NG_EACH (i, N) left[i] = parts.vectors[0][i][k];
        if (kIsSvd || k >= column) by_matrix[k * N + column] = fused_dot<N>(left, half);
        if (!kIsSvd && k > column) by_matrix[column * N + k] = by_matrix[k * N + column];
      }
    }
  }
};

}  // namespace numguard
