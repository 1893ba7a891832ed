// One loop serves every elementwise rule. Unless all operands are contiguous and of one dtype,
// those that are not contiguous in the type of the arithmetic pass through buffers in L1.
#include "core/rules.h"
#include "cpu/isa/access.h"
#include "cpu/isa/loops.h"
#include "cpu/isa/math.h"

namespace numguard::cpu::NG_ISA {
namespace {

constexpr int64_t kBlock = 1024;
constexpr int64_t kLongRow = 128;  // from here on, blocks end with rows so that rows need no buffer

using Pointers = char* [kElementwiseOperands];

template <class C>
using BlockLoop = void (*)(const Pointers&, int64_t, int64_t, const Options<C>&, Counts&);

// Over contiguous operands of type T. A `count` short of a whole pack means that every operand is
// in a buffer, which has room.
template <class Rule, bool kBackward, class T>
void run_block(const Pointers& pointers, int64_t first, int64_t count,
               const Options<Widened<T>>& shared, Counts& counts) {
  using V = Pack<Widened<T>>;
  const Options<Widened<T>> options = shared;
  const char* const in[] = {pointers[kFirstIn], pointers[kSecondIn], pointers[kIncoming]};
  char* const out[] = {pointers[kFirstOut], pointers[kSecondOut]};
  Tally tally;
  tally.counts.first = counts.first;
  if (count < V::kLanes) tally.use_lanes(count);
  for (size_t byte = 0; byte < count * sizeof(T); byte += V::kLanes * sizeof(T)) {
    V x[3] = {}, results[2] = {};
    NG_UNROLL
    for (int k = 0; k < 3; ++k) {
      if (!reads_input<Rule, kBackward>(k)) continue;
      x[k] = load_pack<T>(in[k] + byte);
      prefetch(in[k] + byte, kPrefetchBytes);  // the hardware's own stops at the end of each page
    }
    if (!kBackward) prefetch(out[0] + byte, kPrefetchBytes);
    if (!kBackward) tally.position = first + byte / sizeof(T);
    apply<Rule, kBackward>(x, results, options, tally);
    if (!kBackward || out[0]) store_pack<T>(out[0] + byte, results[0]);
    if (out[1]) store_pack<T>(out[1] + byte, results[1]);
  }
  counts.join(tally.counts);
}

template <class C>
class Blocks {
 public:
  explicit Blocks(const ElementwiseJob& job) : job_(job), loop_(job.loop) {
    for (int k = 0; k < kElementwiseOperands; ++k) {
      size_[k] = number_size(job.stored[k]);
      linear_[k] = loop_.is_linear(k, size_[k]);
    }
  }

  void run(BlockLoop<C> block_loop, Span span, Counts& counts) {
    constexpr int kLanes = Pack<C>::kLanes;
    const int64_t row = loop_.extent[0].size;
    for (int k = kFirstIn; k < kElementwiseOperands; ++k) {
      const int64_t used = job_.data[k] ? 0 : smaller(kBlock, span.end - span.begin + kLanes);
      for (int64_t i = 0; i < used; ++i) buffer_[k][i] = static_cast<C>(job_.constant[k]);
    }
    for (int64_t begin = span.begin, count; begin < span.end; begin += count) {
      int64_t offset[kElementwiseOperands];
      const int64_t left_in_row = row - loop_.locate(begin, offset);
      count = smaller(row >= kLongRow ? smaller(kBlock, left_in_row) : kBlock, span.end - begin);
      const bool whole = count >= kLanes;
      if (whole) count -= count % kLanes;

      Pointers pointers;
      bool is_run[kElementwiseOperands];
      for (int k = 0; k < kElementwiseOperands; ++k) {
        is_run[k] = linear_[k] || count <= left_in_row;
        pointers[k] = k < kFirstIn && !job_.data[k] ? nullptr : buffer(k);
        if (!job_.data[k]) continue;
        char* const start = job_.data[k] + offset[k];
        if (whole && is_run[k] && job_.stored[k] == kOwnType && step(k) == sizeof(C)) {
          pointers[k] = start;
        } else if (k >= kFirstIn) {
          read(k, is_run[k] ? start : nullptr, begin, count);
          for (int64_t i = count; i < kLanes; ++i) buffer_[k][i] = buffer_[k][0];
        }
      }
      block_loop(pointers, begin, count, job_.options<C>(), counts);
      for (int k = 0; k < kFirstIn; ++k) {
        if (pointers[k] == buffer(k))
          write(k, is_run[k] ? job_.data[k] + offset[k] : nullptr, begin, count);
      }
    }
  }

 private:
  static constexpr DType kOwnType = sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32;

  char* buffer(int k) { return reinterpret_cast<char*>(buffer_[k]); }
  int64_t step(int k) const { return linear_[k] ? size_[k] : loop_.stride[0][k]; }

  // `start` is set if the block is one evenly spaced run.
  void read(int k, const char* start, int64_t begin, int64_t count) {
    if (start) return read_run(start, job_.stored[k], step(k), count, buffer_[k]);
    const char* const data = job_.data[k];
    const int64_t stride = loop_.stride[0][k], row = loop_.extent[0].size;
    // Short rows, as in (N, 3) / (N, 1), are read a column at a time.
    if (row < Pack<C>::kLanes && loop_.ndim == 2) {
      const int64_t down = loop_.stride[1][k], first_row = loop_.extent[0].quotient(begin);
      return with_float_type(job_.stored[k], [&](auto stored) NG_LAMBDA {
        for (int64_t column = 0; column < row; ++column) {
          const int64_t wraps = first_row * row + column < begin;
          const char* from = data + (first_row + wraps) * down + column * stride;
          for (int64_t i = (first_row + wraps) * row + column - begin; i < count;
               i += row, from += down) {
            buffer_[k][i] = static_cast<C>(widen(at<decltype(stored)>(from)));
          }
        }
      });
    }
    loop_.for_each_run(
        begin, begin + count, [&](const int64_t* offset, int64_t first, int64_t length) NG_LAMBDA {
          read_run(data + offset[k], job_.stored[k], stride, length, buffer_[k] + (first - begin));
        });
  }

  void write(int k, char* start, int64_t begin, int64_t count) {
    if (start) return write_run(buffer_[k], count, start, job_.stored[k], step(k));
    loop_.for_each_run(begin, begin + count,
                       [&](const int64_t* offset, int64_t first, int64_t length) NG_LAMBDA {
                         write_run(buffer_[k] + (first - begin), length, job_.data[k] + offset[k],
                                   job_.stored[k], loop_.stride[0][k]);
                       });
  }

  const ElementwiseJob& job_;
  const Loop<kElementwiseOperands>& loop_;
  int64_t size_[kElementwiseOperands];
  bool linear_[kElementwiseOperands];
  // The padding keeps the buffers from lying a multiple of 4 KB apart, which confuses the CPU.
  alignas(64) C buffer_[kElementwiseOperands][kBlock + 80];
};

template <class T>
BlockLoop<Widened<T>> loop_of(const ElementwiseJob& job, int& inputs) {
  BlockLoop<Widened<T>> found = nullptr;
  Rules::for_each([&](auto rule, int place) {
    using Rule = decltype(rule);
    if (place != job.rule) return;
    found = job.backward ? run_block<Rule, true, T> : run_block<Rule, false, T>;
    inputs = Rule::kInputs;
  });
  return found;
}

// Whether all operands are contiguous arrays of the job's own dtype.
bool is_uniform(const ElementwiseJob& job, int inputs) {
  for (int k = 0; k < kElementwiseOperands; ++k) {
    const bool is_read =
        k >= kFirstIn && (k < kFirstIn + inputs || (k == kIncoming && job.backward));
    if (!job.data[k] && !is_read) continue;
    if (!job.data[k] || job.stored[k] != job.dtype || !job.loop.is_linear(k, float_size(job.dtype)))
      return false;
  }
  return true;
}

}  // namespace

void elementwise(const ElementwiseJob& job, Span span, Counts& counts) {
  with_float_type(job.dtype, [&](auto stored) NG_LAMBDA {
    using C = Widened<decltype(stored)>;
    int inputs = 0;
    const BlockLoop<C> direct = loop_of<decltype(stored)>(job, inputs);
    if (is_uniform(job, inputs)) {
      const int64_t count = (span.end - span.begin) / Pack<C>::kLanes * Pack<C>::kLanes;
      Pointers pointers;
      for (int k = 0; k < kElementwiseOperands; ++k) {
        pointers[k] = job.data[k] ? job.data[k] + span.begin * sizeof stored : nullptr;
      }
      direct(pointers, span.begin, count, job.options<C>(), counts);
      span.begin += count;
    }
    if (span.begin < span.end) Blocks<C>(job).run(loop_of<C>(job, inputs), span, counts);
  });
}

}  // namespace numguard::cpu::NG_ISA
