// Indexing works in blocks: resolve the indices to addresses without a branch, then move the rows
// with the next ones already requested. Single elements first try a tighter loop.
#include "cpu/isa/copy.h"
#include "cpu/isa/loops.h"

namespace numguard::cpu::NG_ISA {
namespace {

constexpr int kBlock = 256;
constexpr int kRowsAhead = 16, kElementsAhead = 32;
// Prefetching from a smaller table only costs instructions.
constexpr uint64_t kCachedBytes = 1 << 20, kFirstLevelBytes = 1 << 15;

struct Block {
  int count = 0;
  char* table[kBlock + kRowsAhead];  // null where a gather fills
  char* flat[kBlock];
};

// The positions that a tight loop is to do.
struct Run {
  char *table, *flat;
  const char* index;
  int64_t count;
};

// Padding that is also a valid index needs the whole rule at every position.
bool pads_inside(const IndexJob& job) { return job.rule.has_padding && job.rule.padding >= 0; }

// Stores leave the core in order, so without a prefetch each waits for the miss before it. Every
// other move loads first, and loads overlap by themselves.
bool prefetches_elements(const IndexJob& job) {
  return job.size[0] * static_cast<uint64_t>(job.table_stride[0]) >
         (job.move == Move::kAssign ? kFirstLevelBytes : kCachedBytes);
}

struct Mover {
  void (*rows)(const IndexJob&, const Block&);
  // Stops before the first index that is not plainly valid. Returns how many it did.
  int64_t (*elements)(const IndexJob&, Run);
};

template <class Index, class Step>
NG_INLINE int64_t move_while_valid(const IndexJob& job, Run run, Step&& step) {
  const int64_t* const stride = job.loop.stride[0];
  const int64_t table_step = stride[kTable], flat_step = stride[kFlat], index_step = stride[kIndex];
  const int64_t table_stride = job.table_stride[0];
  const uint64_t size = job.size[0];
  int64_t left = run.count;
  const auto move_until = [&](int64_t stop, auto prefetches) NG_LAMBDA {
    _Pragma("GCC unroll 2") for (; left > stop; --left) {
      const uint64_t value = at<Index>(run.index);
      if (!NG_LIKELY(value < size)) return;
      if constexpr (prefetches) {
        prefetch(run.table,
                 static_cast<uint64_t>(at<Index>(run.index + kElementsAhead * index_step)) *
                     table_stride);
      }
      step(run.table + value * table_stride, run.flat);
      run.table += table_step, run.flat += flat_step, run.index += index_step;
    }
  };
  if (prefetches_elements(job)) move_until(kElementsAhead, std::true_type{});
  move_until(0, std::false_type{});
  return run.count - left;
}

// The bytes of one number of the table.
template <class T, Move kMove>
constexpr int64_t kItem = kMove == Move::kWideSum ? sizeof(float) : sizeof(T);

template <class T, Move kMove>
NG_INLINE void move_element(char* table, char* flat) {
  if constexpr (kMove == Move::kGather) {
    memcpy(flat, table, sizeof(T));
  } else if constexpr (kMove == Move::kAssign) {
    memcpy(table, flat, sizeof(T));
  } else if constexpr (kMove == Move::kWideSum) {
    at<float>(table) += widen(at<T>(flat));
  } else {
    at<T>(table) = combine<kMove>(at<T>(table), at<T>(flat));
  }
}

// Contiguous vectors in the cache have a loop without strides, which is a fifth faster.
template <class T, Move kMove, class Index>
NG_INLINE int64_t move_elements_by(const IndexJob& job, Run run) {
  const int64_t* const stride = job.loop.stride[0];
  const bool is_dense = stride[kTable] == 0 && stride[kFlat] == sizeof(T) &&
                        stride[kIndex] == sizeof(Index) && job.table_stride[0] == kItem<T, kMove>;
  if (!is_dense || prefetches_elements(job)) {
    return move_while_valid<Index>(
        job, run, [](char* table, char* flat) NG_LAMBDA { move_element<T, kMove>(table, flat); });
  }
  const uint64_t size = job.size[0];
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < run.count; ++i) {
    const uint64_t value = at<Index>(run.index + i * sizeof(Index));
    if (!NG_LIKELY(value < size)) return i;
    move_element<T, kMove>(run.table + value * kItem<T, kMove>, run.flat + i * sizeof(T));
  }
  return run.count;
}

template <class T, Move kMove>
int64_t move_elements(const IndexJob& job, Run run) {
  return job.is_int64[0] ? move_elements_by<T, kMove, int64_t>(job, run)
                         : move_elements_by<T, kMove, int32_t>(job, run);
}

template <class T, Move kMove>
NG_INLINE void reduce_row(char* __restrict table, char* __restrict flat, int64_t bytes) {
  constexpr int64_t kSize = kItem<T, kMove>;
  int64_t i = 0;
  if constexpr ((kMove == Move::kSum || kMove == Move::kWideSum) && !std::is_integral_v<T>) {
    using C = Widened<T>;
    for (; (i + Pack<C>::kLanes) * kSize <= bytes; i += Pack<C>::kLanes) {
      char* const sum = table + i * kSize;
      store_pack<C>(sum, load_pack<C>(sum) + load_pack<T>(flat + i * sizeof(T)));
    }
  }
  for (; i * kSize < bytes; ++i) move_element<T, kMove>(table + i * kSize, flat + i * sizeof(T));
}

// These add `Term`s to a 16-bit table, each time rounding from the sums so far.
template <class T, class Term>
NG_INLINE void add_to_few(const FewSums& few, char* place, const char* term) {
  FewSums::Slot& slot = few.find(place);
  const float sum = (slot.row ? slot.sum : widen(at<T>(place))) + widen(at<Term>(term));
  slot.row = place, slot.sum = sum, at<T>(place) = narrow<T>(sum);
}

template <class T, class Term>
int64_t add_few_elements(const IndexJob& job, Run run) {
  const auto step = [few = *job.few](char* place, char* term)
                        NG_LAMBDA { add_to_few<T, Term>(few, place, term); };
  return job.is_int64[0] ? move_while_valid<int64_t>(job, run, step)
                         : move_while_valid<int32_t>(job, run, step);
}

template <class T, class Term>
void add_few_rows(const IndexJob& job, const Block& block) {
  using V = Pack<float>;
  FewSums few = *job.few;
  const int64_t width = job.row_bytes / sizeof(T);
  if (width == 1) {
    for (int n = 0; n < block.count; ++n) prefetch(block.table[n]);
    for (int n = 0; n < block.count; ++n) add_to_few<T, Term>(few, block.table[n], block.flat[n]);
    return;
  }
  for (int n = 0; n < block.count; ++n) {
    if (const char* const ahead = block.table[n + kRowsAhead])
      prefetch_row(ahead, job.row_bytes), prefetch(few.home(ahead));
    char *const row = block.table[n], *const terms = block.flat[n];
    FewSums::Slot& slot = few.find(row);
    const bool is_new = !slot.row;
    if (is_new) slot.row = row, slot.entry = few.entries++;
    float* const sums = few.sums + slot.entry * width;
    int64_t i = 0;
    for (; i + V::kLanes <= width; i += V::kLanes) {
      const V before =
          is_new ? load_pack<T>(row + i * sizeof(T)) : V(load_vector<Vector<float>>(sums + i));
      const V sum = before + load_pack<Term>(terms + i * sizeof(Term));
      store_vector(sums + i, sum.raw), store_pack<T>(row + i * sizeof(T), sum);
    }
    for (; i < width; ++i) {
      T& stored = at<T>(row + i * sizeof(T));
      sums[i] = (is_new ? widen(stored) : sums[i]) + widen(at<Term>(terms + i * sizeof(Term)));
      stored = narrow<T>(sums[i]);
    }
  }
  job.few->entries = few.entries;
}

template <class T, Move kMove>
void move_rows(const IndexJob& job, const Block& block) {
  const int64_t bytes = job.row_bytes;
  const int count = block.count;
  const FillRow fill(job.fill, kMove == Move::kGather ? bytes : 0);
  if (bytes == kItem<T, kMove>) {
    for (int i = 0; i < count; ++i) prefetch(block.table[i]);
    for (int i = 0; i < count; ++i) {
      char* const table = block.table[i];
      move_element<T, kMove>(
          kMove != Move::kGather || table ? table : const_cast<char*>(fill.bytes), block.flat[i]);
    }
    return;
  }
  const bool prefetches = job.size[0] * static_cast<uint64_t>(job.table_stride[0]) > kCachedBytes;
  for (int i = 0; prefetches && i < smaller(count, kRowsAhead); ++i) {
    prefetch_row(block.table[i] ? block.table[i] : fill.bytes, bytes);
  }
  for (int i = 0; i < count; ++i) {
    const char* const ahead = block.table[i + kRowsAhead];
    if (prefetches) prefetch_row(ahead ? ahead : fill.bytes, bytes);
    if constexpr (kMove == Move::kGather) {
      fill.copy(block.flat[i], block.table[i], bytes);
    } else if constexpr (kMove == Move::kAssign) {
      copy_row(block.table[i], block.flat[i], bytes);
    } else {
      reduce_row<T, kMove>(block.table[i], block.flat[i], bytes);
    }
  }
}

bool suits_tight_loop(const IndexJob& job, int64_t item) {
  return job.row_bytes == item && job.indices == 1 && !pads_inside(job);
}

template <class T, Move kMove>
Mover mover_of(const IndexJob& job) {
  const bool single = suits_tight_loop(job, kItem<T, kMove>);
  return {move_rows<T, kMove>, single ? move_elements<T, kMove> : nullptr};
}

template <class T, class Term>
Mover few_adder(const IndexJob& job) {
  const bool single = suits_tight_loop(job, sizeof(T));
  return {add_few_rows<T, Term>, single ? add_few_elements<T, Term> : nullptr};
}

template <Move kMove>
Mover copier(const IndexJob& job) {
  if (job.row_bytes == 8) return mover_of<uint64_t, kMove>(job);
  if (job.row_bytes == 4) return mover_of<uint32_t, kMove>(job);
  return job.row_bytes == 2 ? mover_of<uint16_t, kMove>(job) : mover_of<uint8_t, kMove>(job);
}

Mover choose_mover(const IndexJob& job) {
  if (job.move == Move::kGather) return copier<Move::kGather>(job);
  if (job.move == Move::kAssign) return copier<Move::kAssign>(job);
  if (job.few) {
    const bool is_half = job.few->dtype == DType::kFloat16;
    if (job.dtype == DType::kFloat32)
      return is_half ? few_adder<Half, float>(job) : few_adder<BFloat16, float>(job);
    return is_half ? few_adder<Half, Half>(job) : few_adder<BFloat16, BFloat16>(job);
  }
  Mover mover{};
  with_reduction(job.move, job.dtype, [&](auto element, auto tag) {
    if constexpr (tag.kMove <= Move::kWideSum) mover = mover_of<decltype(element), tag.kMove>(job);
  });
  return mover;
}

// Adds positions to the block, which has room for them. Returns how many were bad.
template <int N>
int64_t resolve_run(const IndexJob& shared, const int64_t* start, int64_t first, int64_t count,
                    Span owned, Block& __restrict block) {
  const IndexJob& __restrict job = shared;
  int64_t offset[N], step[N], bad = 0;
  for (int k = 0; k < N; ++k)
    step[k] = job.loop.stride[0][k], offset[k] = start[k] + first * step[k];
  const uintptr_t table = reinterpret_cast<uintptr_t>(job.data[kTable]);
  char* const flat = job.data[kFlat];
  const uint64_t owned_begin = owned.begin, owned_size = owned.end - owned_begin;
  int64_t place = block.count;
  const auto advance = [&]() NG_LAMBDA {
    NG_UNROLL
    for (int k = 0; k < N; ++k) offset[k] += step[k];
  };
  // The short way, until an index is not plainly valid.
  for (const bool plain = !pads_inside(job); plain && count > 0; --count) {
    uint64_t found = offset[kTable];
    bool inside = true;
    NG_UNROLL
    for (int k = 0; k < N - kIndex; ++k) {
      const uint64_t value = job.index(k, offset[kIndex + k]);
      inside &= value < static_cast<uint64_t>(job.size[k]);
      found += value * job.table_stride[k];
    }
    if (!NG_LIKELY(inside)) break;
    block.table[place] = reinterpret_cast<char*>(table + found);
    block.flat[place] = flat + offset[kFlat];
    place += found - owned_begin < owned_size;
    advance();
  }
  for (const bool fills = job.move == Move::kGather; count > 0; --count) {
    const Resolved found = job.resolve(offset);
    const bool moves = found.moves & (found.offset - owned_begin < owned_size);
    block.table[place] = reinterpret_cast<char*>((table + found.offset) & -uintptr_t{moves});
    block.flat[place] = flat + offset[kFlat];
    place += moves | fills, bad += found.bad;
    advance();
  }
  block.count = place;
  return bad;
}

int64_t move(const IndexJob& job, Span span, Span owned) {
  const Mover mover = choose_mover(job);
  const auto resolve = job.indices == 1   ? resolve_run<kIndex + 1>
                       : job.indices == 2 ? resolve_run<kIndex + 2>
                       : job.indices == 3 ? resolve_run<kIndex + 3>
                                          : resolve_run<kIndexOperands>;
  const int64_t* const stride = job.loop.stride[0];
  Block block;
  const auto flush = [&] {
    for (int i = 0; i < kRowsAhead; ++i) block.table[block.count + i] = nullptr;
    mover.rows(job, block);
    block.count = 0;
  };
  int64_t bad = 0;
  job.loop.for_each_run(
      span.begin, span.end, [&](const int64_t* offset, int64_t, int64_t length) NG_LAMBDA {
        for (int64_t done = 0; done < length;) {
          // Writes keep their order, so the tight loop waits until the block is empty.
          if (mover.elements && block.count == 0 && job.size[0] > 0) {
            const auto address = [&](int k) NG_LAMBDA {
              return job.data[k] + offset[k] + done * stride[k];
            };
            done += mover.elements(
                job, {address(kTable), address(kFlat), address(kIndex), length - done});
            if (done == length) break;
          }
          const int64_t count = smaller<int64_t>(kBlock - block.count, length - done);
          bad += resolve(job, offset, done, count, owned, block);
          done += count;
          if (block.count > kBlock / 2) flush();
        }
      });
  flush();
  return bad;
}

// Whether a contiguous run is all in [0, size). Only then are no signs set, so no compare is
// needed.
template <class Index>
bool all_inside(const char* address, int64_t count, int64_t size) {
  using Bits = std::make_unsigned_t<Index>;
  const Bits* const values = reinterpret_cast<const Bits*>(address);
  const Bits last = sizeof(Index) == 4 ? smaller<int64_t>(size - 1, INT32_MAX) : size - 1;
  Bits signs = 0;
  for (int64_t i = 0; i < count; ++i) signs |= values[i] | (last - values[i]);
  return static_cast<Index>(signs) >= 0 && size > 0;
}

template <int N>
int64_t check(const IndexJob& shared, Span span, Counts& counts) {
  const IndexJob job = shared;  // a copy that the mask's stores cannot alias
  const int64_t* const stride = job.loop.stride[0];
  const bool can_skim = job.indices == 1 && !job.data[kSizes] &&
                        stride[kIndex] == (job.is_int64[0] ? 8 : 4) &&
                        !(job.data[kMask] && (pads_inside(job) || stride[kMask] != 1));
  const auto skim = job.is_int64[0] ? all_inside<int64_t> : all_inside<int32_t>;
  int64_t bad = 0;
  job.loop.for_each_run(
      span.begin, span.end, [&](const int64_t* start, int64_t first, int64_t length) NG_LAMBDA {
        for (int64_t done = 0; done < length; done += 4 * kBlock) {
          const int64_t count = smaller<int64_t>(4 * kBlock, length - done);
          int64_t offset[N];
          for (int k = 0; k < N; ++k) offset[k] = start[k] + done * stride[k];
          if (can_skim && skim(job.data[kIndex] + offset[kIndex], count, job.size[0])) {
            if (job.data[kMask]) memset(job.data[kMask] + offset[kMask], 1, count);
            continue;
          }
          for (int64_t i = 0; i < count; ++i) {
            const Resolved found = job.examine(offset);
            if (job.data[kMask]) at<bool>(job.data[kMask] + offset[kMask]) = found.genuine();
            if (bad == 0 && found.bad) counts.note((first + done + i) * job.weight);
            bad += found.bad;
            for (int k = 0; k < N; ++k) offset[k] += stride[k];
          }
        }
      });
  return bad;
}

}  // namespace

void index(const IndexJob& job, Span span, Span owned, Counts& counts) {
  const auto checker = job.indices == 1 ? check<kIndex + 1> : check<kIndexOperands>;
  counts.add(kOutOfBounds, job.weight * (job.move == Move::kCheck ? checker(job, span, counts)
                                                                  : move(job, span, owned)));
}

}  // namespace numguard::cpu::NG_ISA
