// A list of tensors as a kernel parameter. Nothing is uploaded, so a graph can capture the launch.
#pragma once

#include <memory>

#include "cuda/intrinsics.h"

namespace numguard::cuda {

// Each of 256 threads reads 8 packets, 4 at a time.
constexpr int kTileBytes = 32768;
constexpr int kPacketsInFlight = 4;

// A run of elements of one tensor.
struct Tile {
  const ScanTensor& tensor;
  const ScanLoop* loop;  // null if contiguous
  int64_t begin;
  int count;

  NG_DEVICE char* dense_start() const { return tensor.data + begin * tensor.item_size(); }

  // The address of element `i`, and its row-major index.
  NG_DEVICE char* element(int i, int64_t& index) const {
    int64_t offset[2] = {(begin + i) * tensor.item_size(), begin + i};
    if (loop) loop->locate(begin + i, offset);
    index = offset[1];
    return tensor.data + offset[0];
  }

  // Shares the tile out among the threads: whole packets of a dense one, and single real numbers
  // for its unaligned ends or for a strided one.
  template <class OnPacket, class OnNumber>
  NG_DEVICE void visit(OnPacket&& on_packet, OnNumber&& on_number) const {
    const int size = float_size(tensor.dtype), thread = thread_index();
    if (!tensor.dense) {
      for (int i = thread; i < count; i += kThreads) {
        int64_t index;
        char* const address = element(i, index);
        on_number(address);
        if (tensor.parts == 2) on_number(address + size);
      }
      return;
    }
    char* const start = dense_start();
    const int bytes = count * tensor.item_size();
    const int head = smaller(bytes, static_cast<int>(-reinterpret_cast<uintptr_t>(start) & 15));
    const int packets = (bytes - head) / 16, tail = head + 16 * packets;
    if (thread * size < head) on_number(start + thread * size);
    if (tail + thread * size < bytes) on_number(start + tail + thread * size);
    using P = Packet<uint64_t>;
    int next = thread;
    NG_NO_UNROLL
    for (; next + (kPacketsInFlight - 1) * kThreads < packets;
         next += kPacketsInFlight * kThreads) {
      P loaded[kPacketsInFlight];
      char* const address = start + head + 16 * next;
      NG_UNROLL
      for (int i = 0; i < kPacketsInFlight; ++i) loaded[i] = load<P>(address + 16 * i * kThreads);
      NG_UNROLL
      for (int i = 0; i < kPacketsInFlight; ++i) on_packet(address + 16 * i * kThreads, loaded[i]);
    }
    NG_NO_UNROLL
    for (; next < packets; next += kThreads)
      on_packet(start + head + 16 * next, load<P>(start + head + 16 * next));
  }
};

// An item size is a power of two, so this needs no division.
NG_INLINE int elements_per_tile(const ScanTensor& tensor) {
  int count = kTileBytes;
  for (int size = tensor.item_size(); size > 1; size /= 2) count /= 2;
  return count;
}

// Searching the prefix sum keeps every block busy, for one huge tensor or a thousand tiny ones.
NG_DEVICE int owner_of_tile(const unsigned* tiles_before, int count, unsigned number) {
  int low = 0, high = count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (tiles_before[middle] <= number) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

template <int kTensors, int kLoops>
struct Batch {
  static constexpr int kMost = kTensors;
  int tensor_count, loop_count;
  unsigned tiles_before[kTensors + 1];
  ScanTensor tensors[kTensors];
  ScanLoop loops[kLoops];

  NG_INLINE int64_t tiles() const { return tiles_before[tensor_count]; }

  NG_DEVICE Tile tile(unsigned number) const {
    const int low = owner_of_tile(tiles_before, tensor_count, number);
    const ScanTensor& tensor = tensors[low];
    const int64_t most = elements_per_tile(tensor), begin = (number - tiles_before[low]) * most;
    return {tensor, tensor.loop < 0 ? nullptr : loops + tensor.loop, begin,
            static_cast<int>(smaller(most, tensor.count - begin))};
  }

  // Returns false if there is no room.
  bool add(ScanTensor tensor, const ScanLoop* all_loops) {
    const int64_t total = tiles() + ceil_div(tensor.count, elements_per_tile(tensor));
    if (tensor_count == kTensors || total > INT32_MAX) return false;
    if (tensor.loop >= 0) {
      const ScanLoop& loop = all_loops[tensor.loop];
      int same = 0;
      while (same < loop_count && memcmp(&loops[same], &loop, sizeof loop) != 0) ++same;
      if (same == kLoops) return false;
      if (same == loop_count) loops[loop_count++] = loop;
      tensor.loop = same;
    }
    tensors[tensor_count++] = tensor;
    tiles_before[tensor_count] = static_cast<unsigned>(total);
    return true;
  }
};

// Every launch copies its parameters, so a few tensors travel in a small batch.
using SmallBatch = Batch<16, 2>;
#if CUDART_VERSION >= 13000
using MiddleBatch = Batch<192, 4>;  // a ResNet-50, in 8 KB
using LargeBatch = Batch<600, 30>;
static_assert(sizeof(LargeBatch) + 192 <= 32764);
#else
using LargeBatch = Batch<72, 4>;  // an older driver may limit parameters to 4 KB
using MiddleBatch = LargeBatch;
static_assert(sizeof(LargeBatch) + 192 <= 4096);
#endif

// Calls `launch(batch)` as few times as will cover the list.
template <class LaunchBatch>
void for_each_batch(const TensorList& list, LaunchBatch&& launch) {
  const auto fill = [&](auto& batch, int64_t next) {
    while (next < list.count && batch.add(list.tensors[next], list.loops)) ++next;
    return next;
  };
  const auto takes_the_rest = [&](auto&& batch, int64_t next) {
    if (list.count - next > batch.kMost || fill(batch, next) < list.count) return false;
    return launch(batch), true;
  };
  for (int64_t next = 0; next < list.count;) {
    if (takes_the_rest(SmallBatch{}, next) || takes_the_rest(MiddleBatch{}, next)) return;
    const auto large = std::make_unique<LargeBatch>();
    next = fill(*large, next);
    if (large->tensor_count == 0) throw std::length_error("too many elements for one CUDA launch");
    launch(*large);
  }
}

}  // namespace numguard::cuda
