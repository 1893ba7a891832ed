// One loop serves every elementwise rule. An operand that is not contiguous in the type of the
// arithmetic passes through a buffer in L1, so each rule is compiled for float and double only.
#include "core/rules.h"
#include "cpu/isa/access.h"
#include "cpu/isa/loops.h"
#include "cpu/isa/math.h"

namespace numguard::cpu::NG_ISA {
namespace {

constexpr int64_t kBlock = 512;
constexpr int64_t kLongRow = 128;  // from here on, blocks end with rows so that rows need no buffer

template <class C>
using Pointers = C* [kElementwiseOperands];

template <class C>
using BlockLoop = void (*)(const Pointers<C>&, int64_t, const Options<C>&, Counts&);

// A `count` short of a whole pack means that every operand is in a buffer, which has room.
template <class Rule, bool kBackward, class C>
void run_block(const Pointers<C>& pointers, int64_t count, const Options<C>& shared,
               Counts& counts) {
  using V = Pack<C>;
  const Options<C> options = shared;
  const C* const in[] = {pointers[kFirstIn], pointers[kSecondIn], pointers[kIncoming]};
  C* const out[] = {pointers[kFirstOut], pointers[kSecondOut]};
  Tally tally;
  if (count < V::kLanes) tally.use_lanes(count);
  for (int64_t i = 0; i < count; i += V::kLanes) {
    V x[3] = {}, results[2] = {};
    NG_UNROLL
    for (int k = 0; k < 3; ++k) {
      if (reads_input<Rule, kBackward>(k)) x[k] = load_vector<Vector<C>>(in[k] + i);
    }
    apply<Rule, kBackward>(x, results, options, tally);
    if (!kBackward || out[0]) store_vector(out[0] + i, results[0].raw);
    if (out[1]) store_vector(out[1] + i, results[1].raw);
  }
  tally.add_to(counts);
}

template <class C>
class Blocks {
 public:
  explicit Blocks(const ElementwiseJob& job) : job_(job), loop_(job.loop) {
    for (int k = 0; k < kElementwiseOperands; ++k) {
      const DType dtype = job.stored[k];
      size_[k] = dtype == DType::kBool ? 1 : dtype == DType::kInt64 ? 8 : float_size(dtype);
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

      Pointers<C> pointers;
      bool is_run[kElementwiseOperands];
      for (int k = 0; k < kElementwiseOperands; ++k) {
        is_run[k] = linear_[k] || count <= left_in_row;
        pointers[k] = k < kFirstIn && !job_.data[k] ? nullptr : buffer_[k];
        if (!job_.data[k]) continue;
        char* const start = job_.data[k] + offset[k];
        if (whole && is_run[k] && job_.stored[k] == kOwnType && step(k) == sizeof(C)) {
          pointers[k] = reinterpret_cast<C*>(start);
        } else if (k >= kFirstIn) {
          read(k, is_run[k] ? start : nullptr, begin, count);
          for (int64_t i = count; i < kLanes; ++i) buffer_[k][i] = buffer_[k][0];
        }
      }
      block_loop(pointers, count, job_.options<C>(), counts);
      for (int k = 0; k < kFirstIn; ++k) {
        if (pointers[k] == buffer_[k])
          write(k, is_run[k] ? job_.data[k] + offset[k] : nullptr, begin, count);
      }
    }
  }

 private:
  static constexpr DType kOwnType = sizeof(C) == 8 ? DType::kFloat64 : DType::kFloat32;

  int64_t step(int k) const { return linear_[k] ? size_[k] : loop_.stride[0][k]; }

  // `start` is set if the block is one evenly spaced run.
  void read(int k, const char* start, int64_t begin, int64_t count) {
    if (start) return read_run(start, job_.stored[k], step(k), count, buffer_[k]);
    loop_.for_each_run(begin, begin + count,
                       [&](const int64_t* offset, int64_t first, int64_t length) NG_LAMBDA {
                         read_run(job_.data[k] + offset[k], job_.stored[k], loop_.stride[0][k],
                                  length, buffer_[k] + (first - begin));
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
  alignas(64) C buffer_[kElementwiseOperands][kBlock];
};

template <class C>
void run(const ElementwiseJob& job, Span span, Counts& counts) {
  BlockLoop<C> block_loop = nullptr;
  Rules::for_each([&](auto rule, int place) {
    using Rule = decltype(rule);
    if (place == job.rule)
      block_loop = job.backward ? run_block<Rule, true, C> : run_block<Rule, false, C>;
  });
  Blocks<C>(job).run(block_loop, span, counts);
}

}  // namespace

void elementwise(const ElementwiseJob& job, Span span, Counts& counts) {
  job.dtype == DType::kFloat64 ? run<double>(job, span, counts) : run<float>(job, span, counts);
}

}  // namespace numguard::cpu::NG_ISA
