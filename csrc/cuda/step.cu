// A guarded step in three kernels. The first reads the loss, the buffers and the gradients once,
// the second draws this rank's findings, and the third decides and keeps or restores the buffers.
#include "cuda/look.h"
#include "cuda/tile_norm.h"

namespace numguard::cuda {
namespace {

// What a thread gathers besides the faults.
struct Measures {
  enum What { kNothing, kLevel, kContents, kSquares } what;
  double sum = 0;
  Contents contents = {};

  template <class T, int kCount>
  NG_DEVICE void operator()(const Packet<T, kCount>& numbers) {
    if (what == kSquares) {
      add_terms<Order::kTwo>(sum, numbers);
    } else if (what != kNothing) {
      NG_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto number = widen(numbers.item[i]);
        what == kLevel ? void(sum += number) : contents.add(number);
      }
    }
  }
};

template <class Tensors>
__global__ void __launch_bounds__(kThreads, 4)
    check_tiles(const __grid_constant__ Tensors batch, const __grid_constant__ CheckJob job,
                const __grid_constant__ StepMemory memory) {
  const Tile tile = batch.tile(block_index());
  const int place = tile.tensor.place;
  Measures measures = {job.is_buffer(place) ? Measures::kContents
                       : place < job.first_buffer
                           ? (job.finds_spikes ? Measures::kLevel : Measures::kNothing)
                       : job.measures_norm ? Measures::kSquares
                                           : Measures::kNothing};
  ScanEffects effects = ScanEffects();
  effects.rows = memory.rows;
  const double factor = place >= job.first_scaled ? job.inverse_scale() : 1;
  Faults faults;
  const bool bad = with_float_type(tile.tensor.dtype, [&](auto stored) {
    using T = decltype(stored);
    const GradientUse use = tile.tensor.use;
    const auto ceiling =
        use.has_ceiling() ? Ceiling<T>(use.ceiling(tile.tensor.dtype, job.scale)) : Ceiling<T>();
    return look<T>(tile, factor, !tile.loop, effects, faults, measures, ceiling);
  });
  StepSums sums = {};
  if (measures.what == Measures::kContents) {
    const bool has_zero = barrier_any(measures.contents.has_zero);
    const bool has_other = barrier_any(measures.contents.has_other);
    if (thread_index() == 0 && has_zero) memory.contents[place].has_zero = true;
    if (thread_index() == 0 && has_other) memory.contents[place].has_other = true;
  } else if (measures.what == Measures::kLevel) {
    sums.level = reduce_block(measures.sum) / tile.tensor.count;
  } else if (measures.what == Measures::kSquares) {
    sums.squares = norm_of_tile(tile, Order::kTwo, measures.sum);
  }
  if (thread_index() == 0 && memory.sums) memory.sums[block_index()] = sums;
  if (!barrier_any(bad)) return;
  if (thread_index() == 0 && tile.tensor.use.has_ceiling()) job.huge[place] = true;
  report(tile, faults, !tile.loop, effects, nullptr);
}

// The sums are joined in a fixed order, so ranks with the same gradients clip them alike.
__global__ void __launch_bounds__(kThreads)
    draw_findings(const __grid_constant__ CheckJob job, const __grid_constant__ StepMemory memory,
                  int64_t tiles, const Deferred* kept) {
  for (int place = thread_index(); place < job.places; place += kThreads) {
    int64_t& first = memory.rows[4 * place + kFinite];
    if (first && memory.contents[place].is_mask()) first = 0;
    if (first) job.note_fault(place);
    job.note_if_huge(place);
  }
  StepSums sums = {};
  for (int64_t i = thread_index(); memory.sums && i < tiles; i += kThreads)
    sums.add(memory.sums[i]);
  sums = {join_block(sums.squares, Order::kTwo), reduce_block(sums.level)};
  if (thread_index() != 0) return;
  job.conclude(sums);
  if (kept->is_kept) job.row[kDeferredFault] = 1;
}

template <int kCount>
struct Pairs {
  static constexpr int kMost = kCount;
  int count;
  unsigned tiles_before[kCount + 1];
  BufferPair pairs[kCount];
};

using FewPairs = Pairs<128>;
using ManyPairs = Pairs<CUDART_VERSION >= 13000 ? 1024 : 128>;  // as for a LargeBatch

NG_DEVICE void copy_tile(char* to, const char* from, int bytes) {
  using P = Packet<uint64_t>;
  const int whole = is_aligned(to, 16) && is_aligned(from, 16) ? bytes & ~15 : 0;
  for (int i = 16 * thread_index(); i < whole; i += 16 * kThreads) store(to + i, load<P>(from + i));
  for (int i = whole + thread_index(); i < bytes; i += kThreads) to[i] = from[i];
}

// Each block decides for itself, from a table that none of them writes.
template <class Buffers>
__global__ void __launch_bounds__(kThreads)
    settle_step(const __grid_constant__ Buffers buffers, const __grid_constant__ SettleJob job,
                bool concludes) {
  unsigned raised = 0;
  for (int rank = thread_index(); rank < job.ranks; rank += kThreads) raised |= job.raised_by(rank);
  const Decision decision(reduce_block(raised, [](unsigned a, unsigned b) { return a | b; }));
  if (concludes && block_index() == 0 && thread_index() == 0) job.conclude(decision);
  if (buffers.count == 0) return;
  const int place = owner_of_tile(buffers.tiles_before, buffers.count, block_index());
  const BufferPair& pair = buffers.pairs[place];
  const int64_t begin = (block_index() - buffers.tiles_before[place]) * kTileBytes;
  char *const live = pair.live + begin, *const good = pair.good + begin;
  const int bytes = smaller<int64_t>(kTileBytes, pair.bytes - begin);
  copy_tile(decision.roll_back ? live : good, decision.roll_back ? good : live, bytes);
}

// Returns the place of the first pair that is left.
template <class Buffers>
size_t settle_some(const SettleJob& job, const std::vector<BufferPair>& all, size_t first,
                   const Launch& launch) {
  const auto buffers = std::make_unique<Buffers>();
  unsigned tiles = 0;
  for (int& count = buffers->count; count < Buffers::kMost && first + count < all.size();) {
    buffers->pairs[count] = all[first + count];
    tiles += ceil_div(all[first + count].bytes, kTileBytes);
    buffers->tiles_before[++count] = tiles;
  }
  start("settle", settle_step<Buffers>, larger(tiles, 1u), kThreads, launch, *buffers, job,
        first == 0);
  return first + buffers->count;
}

}  // namespace

int64_t count_tiles(const TensorList& list) {
  int64_t tiles = 0;
  for (int64_t i = 0; i < list.count; ++i)
    tiles += ceil_div(list.tensors[i].count * list.tensors[i].item_size(), kTileBytes);
  return tiles;
}

void check_step(const TensorList& list, const CheckJob& job, const StepMemory& memory,
                const Deferred* kept, const Launch& launch) {
  int64_t tiles = 0;
  for_each_batch(list, [&](const auto& batch) {
    const StepMemory own = {memory.rows, memory.contents,
                            memory.sums ? memory.sums + tiles : nullptr};
    start("check", check_tiles<std::decay_t<decltype(batch)>>, batch.tiles(), kThreads, launch,
          batch, job, own);
    tiles += batch.tiles();
  });
  start("findings", draw_findings, 1, kThreads, launch, job, memory, tiles, kept);
}

void settle(const SettleJob& job, const std::vector<BufferPair>& buffers, const Launch& launch) {
  size_t next = 0;
  do {
    next = buffers.size() - next <= FewPairs::kMost
               ? settle_some<FewPairs>(job, buffers, next, launch)
               : settle_some<ManyPairs>(job, buffers, next, launch);
  } while (next < buffers.size());
}

}  // namespace numguard::cuda
