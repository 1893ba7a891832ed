// The finite scan. A clean tile writes nothing; only a bad one is read again and classified.
#include "cuda/batch.h"
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

struct Larger {
  NG_DEVICE Counter operator()(Counter a, Counter b) const { return larger(a, b); }
};

// Whether this thread's share of the tile holds a fault. With `kScales`, after multiplying it.
template <bool kScales, class T>
NG_DEVICE bool look(const Tile& tile, double factor) {
  const BitTest test = BitTest::of(tile.tensor.dtype);
  const WordTest words(test);
  uint64_t borrows = 0;
  bool bad = false;
  tile.visit(
      [&](char* address, Packet<uint64_t> packet) {
        if constexpr (kScales) {
          auto numbers = bit_cast<Packet<T>>(packet);
          NG_UNROLL
          for (int i = 0; i < Packet<T>::kSize; ++i)
            numbers.item[i] = scaled(numbers.item[i], factor);
          store(address, packet = bit_cast<Packet<uint64_t>>(numbers));
        }
        borrows |= words.borrows(packet.item[0]) | words.borrows(packet.item[1]);
      },
      [&](char* address) {
        if constexpr (kScales) at<T>(address) = scaled(at<T>(address), factor);
        bad |= test.is_bad(address);
      });
  return bad || (borrows & words.signs) != 0;
}

// Integer atomics make the counts and the first index the same in any order of blocks.
NG_DEVICE void examine(const Tile& tile, const ScanEffects& effects, Counter* counts) {
  if (thread_index() == 0 && effects.found_inf) *effects.found_inf = 1;
  if (thread_index() == 0 && effects.verdict) *effects.verdict = false;
  if (!effects.rows) return;
  const BitTest test = BitTest::of(tile.tensor.dtype);
  constexpr int kFieldBits = 20;  // one field for each kind; a tile has at most 2^15 elements
  Counter kinds = 0, first = 0;
  for (int i = thread_index(); i < tile.count; i += kThreads) {
    int64_t index;
    char* const element = tile.element(i, index);
    const Kind kind = classify(element, tile.tensor.parts, test);
    if (kind == kFinite) continue;
    kinds += Counter{1} << kFieldBits * kind;
    first = larger<Counter>(first, kLastIndex - index);
    if (effects.fills) overwrite(element, tile.tensor, effects.fill);
  }
  kinds = reduce_block(kinds), first = reduce_block(first, Larger{});
  Counter* const row = reinterpret_cast<Counter*>(effects.rows) + 4 * int64_t{tile.tensor.place};
  if (thread_index() == kFinite) atomic_max(row + kFinite, first);
  if (thread_index() >= kFinite) return;
  const Counter count = kinds >> kFieldBits * thread_index() & ((1 << kFieldBits) - 1);
  if (count) atomic_add(row + thread_index(), count);
  if (count && counts) atomic_add(counts + kNonfiniteInput, count);
}

template <class Tensors>
__global__ void __launch_bounds__(kThreads, 4)
    scan_tiles(const __grid_constant__ Tensors batch, const __grid_constant__ ScanEffects effects,
               Counter* counts) {
  const Tile tile = batch.tile(block_index());
  const double factor = effects.scale();
  bool bad = false;
  if (factor == 1) {
    bad = look<false, void>(tile, factor);
  } else {
    with_float_type(tile.tensor.dtype,
                    [&](auto stored) { bad = look<true, decltype(stored)>(tile, factor); });
  }
  if (barrier_any(bad)) examine(tile, effects, counts);
}

}  // namespace

void scan(const TensorList& list, const ScanEffects& effects, const Launch& launch) {
  for_each_batch(list, [&](const auto& batch) {
    start(scan_tiles<std::decay_t<decltype(batch)>>, batch.tiles(), kThreads, launch, batch,
          effects, launch.counts);
  });
}

}  // namespace numguard::cuda
