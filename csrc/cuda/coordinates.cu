// A thread finds one row. For a gather, the block then copies the rows that it found.
#include "cuda/block.h"
#include "cuda/chunks.h"

namespace numguard::cuda {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kThreads)
    insert_keys(const __grid_constant__ CoordinateJob job, Counter* counts) {
  Tally tally;
  const int64_t row = block_index() * kThreads + thread_index();
  if (row < job.count) {
    const Key<kWidth> key = job.key<kWidth>(row);
    const auto swap = [](uint32_t* slot, uint32_t expected, uint32_t desired) {
      return compare_and_swap(slot, expected, desired);
    };
    tally.add(kMissingKey, !job.insert(row, key, key.hash(), swap));
  }
  tally.flush(counts);
}

template <int kWidth, class Chunk>
__global__ void __launch_bounds__(kThreads)
    find_keys(const __grid_constant__ CoordinateJob job, Extent chunks, Counter* counts) {
  __shared__ int64_t rows[kThreads];
  Tally tally;
  const int64_t begin = block_index() * kThreads, query = begin + thread_index();
  if (query < job.count) {
    const Key<kWidth> key = job.key<kWidth>(query);
    const int64_t row = rows[thread_index()] = job.find(key, key.hash());
    tally.position = query;
    tally.add(kMissingKey, row < 0);
    if (job.rows) store(reinterpret_cast<char*>(job.rows + query), row);
    if (job.mask) store(reinterpret_cast<char*>(job.mask + query), row >= 0);
  }
  barrier();  // the rows are found
  const int64_t items = job.out ? smaller<int64_t>(kThreads, job.count - begin) * chunks.size : 0;
  for (int64_t item = thread_index(); item < items; item += kThreads) {
    const int64_t own = chunks.quotient(item), within = (item - own * chunks.size) * sizeof(Chunk);
    const int64_t row = rows[own];
    store(job.out + begin * job.row_bytes + item * sizeof(Chunk),
          row < 0 ? fill_chunk<Chunk>(job.fill, within)
                  : load<Chunk>(job.features + row * job.feature_stride + within));
  }
  tally.flush(counts);
}

}  // namespace

void run(const CoordinateJob& job, const Launch& launch) {
  const int64_t blocks = ceil_div(job.count, kThreads);
  if (job.builds)
    return start("insert", job.width <= 4 ? insert_keys<4> : insert_keys<8>, blocks, kThreads,
                 launch, job, launch.counts);
  const int bytes =
      widest_chunk(job.row_bytes | job.feature_stride | reinterpret_cast<intptr_t>(job.features) |
                   reinterpret_cast<intptr_t>(job.out));
  with_chunk_type(bytes, [&](auto chunk) {
    using Chunk = decltype(chunk);
    const auto kernel = job.width <= 4 ? find_keys<4, Chunk> : find_keys<8, Chunk>;
    start("find", kernel, blocks, kThreads, launch, job, Extent::of(job.row_bytes / bytes),
          launch.counts);
  });
}

}  // namespace numguard::cuda
