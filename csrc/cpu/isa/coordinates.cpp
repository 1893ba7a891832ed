// Every step of a search is a cache miss, so a batch takes each step together, with prefetches.
#include "cpu/isa/copy.h"
#include "cpu/isa/loops.h"

namespace numguard::cpu::NG_ISA {
namespace {

constexpr int kBatch = 64;

NG_INLINE uint32_t compare_and_swap(uint32_t* slot, uint32_t expected, uint32_t desired) {
  __atomic_compare_exchange_n(slot, &expected, desired, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return expected;
}

// A `kKnownWidth` of 0 leaves the width to run time.
template <int kWidth, int kKnownWidth>
void run(const CoordinateJob& shared, Span span, Counts& counts) {
  CoordinateJob job = shared;
  if (kKnownWidth) job.width = kKnownWidth;
  const FillRow fill(job.fill, job.row_bytes);
  int64_t faults = 0;
  for (int64_t begin = span.begin; begin < span.end; begin += kBatch) {
    const int count = smaller<int64_t>(kBatch, span.end - begin);
    Key<kWidth> keys[kBatch];
    uint64_t hashes[kBatch];
    for (int i = 0; i < count; ++i) {
      keys[i] = job.key<kWidth>(begin + i);
      hashes[i] = keys[i].hash();
      prefetch(job.slots + job.home(hashes[i]));
    }
    if (job.builds) {
      for (int i = 0; i < count; ++i)
        faults += !job.insert(begin + i, keys[i], hashes[i], compare_and_swap);
      continue;
    }
    // An empty first slot settles most misses. The rest are listed without a branch.
    int64_t rows[kBatch];
    int open[kBatch], opened = 0;
    for (int i = 0; i < count; ++i) {
      const uint32_t slot = job.slots[job.home(hashes[i])];
      const int64_t likely = (slot & ~job.row_mask) == job.tag(hashes[i]) ? job.row(slot) : 0;
      prefetch(job.coordinates, likely * job.width * 4);
      rows[i] = -1, open[opened] = i, opened += slot != 0;
    }
    for (int j = 0; j < opened; ++j) rows[open[j]] = job.find(keys[open[j]], hashes[open[j]]);
    for (int i = 0; i < count; ++i) faults += rows[i] < 0;
    for (int i = 0; faults && !counts.first && i < count; ++i) {
      if (rows[i] < 0) counts.note(begin + i);
    }
    for (int i = 0; job.mask && i < count; ++i) job.mask[begin + i] = rows[i] >= 0;
    if (job.rows) memcpy(job.rows + begin, rows, count * sizeof *rows);
    if (!job.out) continue;
    const auto feature = [&](int i) NG_LAMBDA {
      return rows[i] < 0 ? nullptr : job.features + rows[i] * job.feature_stride;
    };
    for (int i = 0; i < count; ++i)
      prefetch_row(rows[i] < 0 ? fill.bytes : feature(i), job.row_bytes);
    for (int i = 0; i < count; ++i)
      fill.copy(job.out + (begin + i) * job.row_bytes, feature(i), job.row_bytes);
  }
  counts.add(kMissingKey, faults);
}

}  // namespace

void coordinates(const CoordinateJob& job, Span span, Counts& counts) {
  const auto loop = job.width == 3   ? run<4, 3>
                    : job.width == 4 ? run<4, 4>
                    : job.width < 3  ? run<4, 0>
                                     : run<8, 0>;
  loop(job, span, counts);
}

}  // namespace numguard::cpu::NG_ISA
