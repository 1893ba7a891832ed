// A tile's share of a norm. Most GPUs compute float64 at 1/64 of the rate, so each packet is joined
// in float32, and only the packets in float64. A tile that is out of float32's range is read again.
#pragma once

#include "cuda/batch.h"
#include "cuda/block.h"

namespace numguard::cuda {

// As NormSum::join. Magnitudes are ordered as their bits are, with NaN above all.
template <Order kOrder, class C>
NG_DEVICE C join_terms(C a, C b) {
  using W = typename Word<sizeof(C)>::Type;
  return kOrder == Order::kMax ? bit_cast<C>(larger(bit_cast<W>(a), bit_cast<W>(b))) : a + b;
}

// The least float, unless all are zero. Squares that start from it cannot vanish unnoticed.
template <class T, int kCount>
NG_DEVICE float trace_of(const Packet<T, kCount>& numbers) {
  constexpr uint32_t kMagnitudes = sizeof(T) == 2 ? 0x7fff7fff : 0x7fffffff;
  uint32_t bits = 0;
  if constexpr (kCount == 1) {
    bits = bit_cast<typename Word<sizeof(T)>::Type>(numbers);
  } else {
    const Bits words = bit_cast<Bits>(numbers);
    bits = words.item[0] | words.item[1] | words.item[2] | words.item[3];
  }
  return bit_cast<float>(smaller(bits & kMagnitudes, 1u));
}

// Joins the terms of `numbers` to a thread's share, which `norm_of_tile` must then finish.
template <Order kOrder, class T, int kCount>
NG_DEVICE void add_terms(double& share, const Packet<T, kCount>& numbers) {
  using C = Widened<T>;
  using W = typename Word<sizeof(C)>::Type;
  C own = 0;
  if constexpr (kOrder == Order::kTwo && sizeof(C) == 4) own = trace_of(numbers);
  NG_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const C x = widen(numbers.item[i]);
    own = kOrder == Order::kTwo   ? multiply_add(x, x, own)
          : kOrder == Order::kOne ? own + magnitude(x)
                                  : join_terms<kOrder>(own, bit_cast<C>(bit_cast<W>(x) << 1 >> 1));
  }
  share = join_terms<kOrder, double>(share, own);
}

NG_DEVICE double join_block(double share, Order order) {
  if (order != Order::kMax) return reduce_block(share);
  return bit_cast<double>(reduce_block(bit_cast<Counter>(share), Larger{}));
}

NG_DEVICE NormSum join_block(NormSum share, Order order) {
  return {join_block(share.plain, order), join_block(share.shrunk, order)};
}

// Every thread of the block must call this, and gets the result.
NG_DEVICE NormSum norm_of_tile(const Tile& tile, Order order, double share) {
  // Underflow takes less than 2^-134 from a tile.
  constexpr double kLeastTrusted = 0x1p-100;
  const double total = join_block(share, order);
  NormSum sum = {};
  if (NG_LIKELY(total != kInfinity && !(total > 0 && total < kLeastTrusted))) {
    sum.add_piece(order, [&](double) { return total; });
    return sum;
  }
  const DType dtype = tile.tensor.dtype;
  NG_NO_UNROLL
  for (int i = thread_index(), shift = tile.tensor.parts - 1; i < tile.count << shift;
       i += kThreads) {
    int64_t index;
    const char* const element = tile.element(i >> shift, index);
    const double x = load_float<double>(element + (i & shift) * float_size(dtype), dtype);
    sum.add(order, {NormSum::term(order, x), NormSum::term(order, x * NormSum::kShrink)});
  }
  return join_block(sum, order);
}

}  // namespace numguard::cuda
