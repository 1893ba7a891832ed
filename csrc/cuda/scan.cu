// The finite scan.
#include "cuda/look.h"

namespace numguard::cuda {
namespace {

NG_DEVICE bool look_at_bytes(const Tile& tile) {
  const BitTest test = BitTest::of(tile.tensor.dtype);
  const WordTest words(test);
  uint64_t borrows = 0;
  bool bad = false;
  tile.visit(
      [&](char*, Packet<uint64_t> packet) {
        borrows |= words.borrows(packet.item[0]) | words.borrows(packet.item[1]);
      },
      [&](char* address) { bad |= test.is_bad(address); });
  return bad || (borrows & words.signs) != 0;
}

template <class Tensors>
__global__ void __launch_bounds__(kThreads, 4)
    scan_tiles(const __grid_constant__ Tensors batch, const __grid_constant__ ScanEffects effects,
               Counter* counts) {
  const double factor = effects.scale();
  if (effects.only_scales && factor == 1) return;
  const Tile tile = batch.tile(block_index());
  const bool reports = effects.rows || counts || effects.fills;
  const bool classifies =
      reports && !tile.loop && tile.tensor.parts == 1 && is_arithmetic_float(tile.tensor.dtype);
  Faults faults;
  const bool bad =
      !is_arithmetic_float(tile.tensor.dtype)
          ? look_at_bytes(tile)
          : with_float_type(tile.tensor.dtype, [&](auto stored) {
              return look<decltype(stored)>(tile, factor, classifies, effects, faults, [](auto) {});
            });
  if (!barrier_any(bad)) return;
  if (thread_index() == 0 && effects.found_inf) *effects.found_inf = 1;
  if (thread_index() == 0 && effects.verdict) *effects.verdict = false;
  if (reports) report(tile, faults, classifies, effects, counts);
}

}  // namespace

void scan(const TensorList& list, const ScanEffects& effects, const Launch& launch) {
  for_each_batch(list, [&](const auto& batch) {
    start("scan", scan_tiles<std::decay_t<decltype(batch)>>, batch.tiles(), kThreads, launch, batch,
          effects, launch.counts);
  });
}

}  // namespace numguard::cuda
