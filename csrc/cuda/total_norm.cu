// The norm of a list of tensors, in two stages and a fixed order, so it repeats bit for bit.
#include "cuda/batch.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

template <class T>
NG_DEVICE double sum_terms(const Tile& tile, Order order, double scale) {
  double sum = 0;
  const auto add = [&](T number) {
    const double wide = sizeof(T) == 8 ? widen(number) * scale : widen(number);
    sum = NormSum::join(order, sum, NormSum::term(order, wide));
  };
  tile.visit(
      [&](char*, Packet<uint64_t> packet) {
        const auto numbers = bit_cast<Packet<T>>(packet);
        NG_UNROLL
        for (int i = 0; i < Packet<T>::kSize; ++i) add(numbers.item[i]);
      },
      [&](char* address) { add(at<T>(address)); });
  return sum;
}

NG_DEVICE NormSum join_block(NormSum sum, Order order) {
  const auto join = [order](double a, double b) { return NormSum::join(order, a, b); };
  return {reduce_block(sum.plain, join), reduce_block(sum.shrunk, join)};
}

template <class Tensors>
__global__ void __launch_bounds__(kThreads)
    sum_tiles(const __grid_constant__ Tensors batch, Order order, NormSum* by_block) {
  NormSum sum = {};
  for (int64_t number = block_index(); number < batch.tiles(); number += grid_size()) {
    const Tile tile = batch.tile(number);
    sum.add_piece(order, [&](double scale) {
      return with_float_type(tile.tensor.dtype, [&](auto stored) {
        return sum_terms<decltype(stored)>(tile, order, scale);
      });
    });
  }
  sum = join_block(sum, order);
  if (thread_index() == 0) by_block[block_index()].add(order, sum);
}

__global__ void __launch_bounds__(kThreads)
    finish_norm(const NormSum* by_block, Order order, double* norm) {
  NormSum sum = {};
  for (int i = thread_index(); i < kNormBlocks; i += kThreads) sum.add(order, by_block[i]);
  sum = join_block(sum, order);
  if (thread_index() == 0) *norm = sum.norm(order);
}

}  // namespace

void total_norm(const TensorList& list, Order order, double* norm, NormSum* scratch,
                const Launch& launch) {
  for_each_batch(list, [&](const auto& batch) {
    const int64_t blocks = smaller<int64_t>(batch.tiles(), kNormBlocks);
    start(sum_tiles<std::decay_t<decltype(batch)>>, blocks, kThreads, launch, batch, order,
          scratch);
  });
  start(finish_norm, 1, kThreads, launch, scratch, order, norm);
}

}  // namespace numguard::cuda
