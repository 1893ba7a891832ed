// The norm of a list of tensors, in two stages and a fixed order, so it repeats bit for bit.
#include "cuda/tile_norm.h"

namespace numguard::cuda {
namespace {

template <class T, Order kOrder>
NG_DEVICE double share_of(const Tile& tile) {
  double share = 0;
  tile.visit(
      [&](char*, Packet<uint64_t> packet) {
        add_terms<kOrder>(share, bit_cast<Packet<T>>(packet));
      },
      [&](char* address) { add_terms<kOrder>(share, load<Packet<T, 1>>(address)); });
  return share;
}

// The first `written` sums are there from an earlier batch.
template <class Tensors>
__global__ void __launch_bounds__(kThreads, 4)
    sum_tiles(const __grid_constant__ Tensors batch, Order order, NormSum* by_block, int written) {
  NormSum sum = {};
  for (int64_t number = block_index(); number < batch.tiles(); number += grid_size()) {
    const Tile tile = batch.tile(number);
    const double share = with_float_type(tile.tensor.dtype, [&](auto stored) {
      using T = decltype(stored);
      if (order == Order::kTwo) return share_of<T, Order::kTwo>(tile);
      return order == Order::kOne ? share_of<T, Order::kOne>(tile) : share_of<T, Order::kMax>(tile);
    });
    const NormSum own = norm_of_tile(tile, order, share);
    if (thread_index() == 0) sum.add(order, own);
  }
  if (thread_index() != 0) return;
  if (block_index() < written) sum.add(order, by_block[block_index()]);
  by_block[block_index()] = sum;
}

__global__ void __launch_bounds__(kThreads)
    finish_norm(NormSum* by_block, int written, Order order, Clipping clipping) {
  NormSum sum = {};
  for (int i = thread_index(); i < written; i += kThreads) sum.add(order, by_block[i]);
  sum = join_block(sum, order);
  if (thread_index() == 0) by_block->plain = clipping.finish(sum, order);
}

}  // namespace

void total_norm(const TensorList& list, Order order, const Clipping& clipping, char* scratch,
                const Launch& launch) {
  NormSum* const sums = reinterpret_cast<NormSum*>(scratch);
  int written = 0;
  for_each_batch(list, [&](const auto& batch) {
    const int blocks = smaller<int64_t>(batch.tiles(), kNormBlocks);
    start("sum tiles", sum_tiles<std::decay_t<decltype(batch)>>, blocks, kThreads, launch, batch,
          order, sums, written);
    written = larger(written, blocks);
  });
  start("finish norm", finish_norm, 1, kThreads, launch, sums, written, order, clipping);
}

}  // namespace numguard::cuda
