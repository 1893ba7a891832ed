// The norm of a list of tensors, in two stages and a fixed order, so it repeats bit for bit.
#include "cuda/batch.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

// Each packet is joined by itself first, so that the running sum waits for one addition a packet.
template <class T, Order kOrder>
NG_DEVICE double sum_terms(const Tile& tile, double scale) {
  double sum = 0;
  const auto term = [&](T number) {
    return NormSum::term(kOrder, sizeof(T) == 8 ? widen(number) * scale : double{widen(number)});
  };
  tile.visit(
      [&](char*, Packet<uint64_t> packet) {
        const auto numbers = bit_cast<Packet<T>>(packet);
        double own = term(numbers.item[0]);
        NG_UNROLL
        for (int i = 1; i < Packet<T>::kSize; ++i)
          own = NormSum::join(kOrder, own, term(numbers.item[i]));
        sum = NormSum::join(kOrder, sum, own);
      },
      [&](char* address) { sum = NormSum::join(kOrder, sum, term(load<T>(address))); });
  return sum;
}

NG_DEVICE NormSum join_block(NormSum sum, Order order) {
  const auto join = [order](double a, double b) { return NormSum::join(order, a, b); };
  return {reduce_block(sum.plain, join), reduce_block(sum.shrunk, join)};
}

// The first `written` sums are there from an earlier batch.
template <class Tensors>
__global__ void __launch_bounds__(kThreads, 4)
    sum_tiles(const __grid_constant__ Tensors batch, Order order, NormSum* by_block, int written) {
  NormSum sum = {};
  for (int64_t number = block_index(); number < batch.tiles(); number += grid_size()) {
    const Tile tile = batch.tile(number);
    double piece[2] = {};
    // Only float64 can overflow here, and it then goes round again.
    NG_NO_UNROLL
    for (double scale = 1;; scale = NormSum::kShrink) {
      piece[1] = with_float_type(tile.tensor.dtype, [&](auto stored) {
        using T = decltype(stored);
        if (order == Order::kTwo) return sum_terms<T, Order::kTwo>(tile, scale);
        return order == Order::kOne ? sum_terms<T, Order::kOne>(tile, scale)
                                    : sum_terms<T, Order::kMax>(tile, scale);
      });
      if (scale == 1) piece[0] = piece[1];
      if (scale != 1 || is_finite(piece[0])) break;
    }
    sum.add_piece(order, [&](double scale) { return scale == 1 ? piece[0] : piece[1]; });
  }
  sum = join_block(sum, order);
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
