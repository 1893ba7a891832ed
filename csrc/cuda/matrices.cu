// A thread takes a small matrix, and a block a larger one. Where that would leave the GPU idle,
// many blocks survey a matrix, and a second launch joins their surveys in a fixed order and
// repairs.
#include "cuda/block.h"

namespace numguard::cuda {
namespace {

constexpr int64_t kLargestForOneThread = 64, kLargestForOneBlock = 16384;  // numbers
constexpr int64_t kLeastInPiece = 2048, kMostPieces = 512;
// Over a whole batch. A repair is rare, and each of its blocks reads every survey of its matrix.
constexpr int64_t kSurveyingBlocks = 1024, kRepairingBlocks = 128;

struct Blocks {
  static constexpr bool kIsOne = false;
  int rank, size, lanes;
  bool is_whole;

  NG_DEVICE static bool any(bool flag) { return barrier_any(flag); }
  template <class C>
  NG_DEVICE static C sum(C number) {
    return reduce_block(number);
  }
  template <class T>
  NG_DEVICE static T share(T value, bool is_own, int turn) {
    __shared__ T values[2];  // since the next may be written before all have read this one
    if (is_own) values[turn & 1] = value;
    barrier();  // the value is written
    return values[turn & 1];
  }
  template <class C>
  NG_DEVICE C sum_lanes(C number) const {
    NG_NO_UNROLL
    for (int distance = lanes / 2; distance > 0; distance /= 2)
      number += exchange_in_warp(number, distance);
    return number;
  }
};

template <class C>
NG_DEVICE Survey<C> join_pieces(const Survey<C>* pieces, int count) {
  Survey<C> all = {};
  NG_NO_UNROLL
  for (int i = thread_index(); i < count; i += block_size()) {
    const Survey<C> one = pieces[i];
    all.changes.trace += one.changes.trace, all.changes.squares += one.changes.squares;
    if (one.cancellation.times > all.cancellation.times) all.cancellation = one.cancellation;
    all.bad_input |= one.bad_input, all.bad_result |= one.bad_result, all.tied |= one.tied;
  }
  return all;
}

template <class C>
NG_DEVICE void join_threads(const MatrixJob& job, Survey<C>& found) {
  if (barrier_any(found.bad_input || found.bad_result || found.tied)) {
    found.bad_input = barrier_any(found.bad_input), found.tied = barrier_any(found.tied);
    found.bad_result = barrier_any(found.bad_result);
  }
  if (job.is_inverse)
    found.changes = {reduce_block(found.changes.trace), reduce_block(found.changes.squares)};
  if (job.factors.data) {
    const auto largest = [](auto a, auto b) { return larger(a, b); };
    const Cancellation<C> own = found.cancellation;
    const C times = reduce_block(own.times, largest);
    found.cancellation = {times, reduce_block(own.times == times ? own.place : 0, largest)};
  }
}

// With `surveys` and no `surveyed`, a block only writes its own. Else it joins that many of them.
template <class C>
struct Sharing {
  Extent pieces;
  Survey<C>* surveys;
  int surveyed, lanes;
};

template <class C>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 4 ? 4 : 2)
    large_matrices(const __grid_constant__ MatrixJob job, Sharing<C> sharing, Counter* counts) {
  const int64_t item = sharing.pieces.quotient(block_index());
  const int pieces = sharing.pieces.size, piece = block_index() - item * pieces;
  const Blocks team = {piece * block_size() + thread_index(), pieces * block_size(), sharing.lanes,
                       pieces == 1};
  Survey<C> found = sharing.surveyed
                        ? join_pieces(sharing.surveys + item * sharing.surveyed, sharing.surveyed)
                        : job.survey<C>(item, team);
  join_threads(job, found);
  if (sharing.surveys && !sharing.surveyed) {
    if (thread_index() == 0) sharing.surveys[block_index()] = found;
    return;
  }
  Tally tally;
  job.repair(item, team, found, tally);
  tally.flush(counts);
}

template <class C>
__global__ void __launch_bounds__(kThreads, 2)
    matrices_by_thread(const __grid_constant__ MatrixJob job, Counter* counts) {
  const int64_t item = block_index() * kThreads + thread_index();
  Tally tally;
  if (item < job.count) job.repair(item, OneThread{}, job.survey<C>(item, OneThread{}), tally);
  tally.flush(counts);
}

// Four threads take turns down one column of a band of rows. So a warp reads 4 rows by 8 columns,
// which lie in few cache lines both in a matrix and in its transpose.
constexpr int kBand = 32, kInColumn = 4;

template <class C>
__global__ void __launch_bounds__(kThreads)
    couple_vectors(const __grid_constant__ MatrixJob job, Extent columns, Extent bands) {
  const int64_t column = (block_index() * kThreads + thread_index()) / kInColumn;
  const int64_t band = columns.quotient(column), item = bands.quotient(band);
  if (item >= job.count) return;
  const unsigned j = column - band * columns.size, first = (band - item * bands.size) * kBand;
  const unsigned end = smaller<unsigned>(first + kBand, columns.size);
  const C largest = job.largest_value<C>(item);
  NG_NO_UNROLL
  for (unsigned i = first + thread_index() % kInColumn; i < end; i += kInColumn)
    job.couple(item, i, j, largest);
}

int64_t numbers_of(const MatrixJob& job) {
  return larger(job.in[0].rows * job.in[0].columns, job.result.rows * job.result.columns);
}

int64_t pieces_of(const MatrixJob& job) {
  if (job.step == MatrixStep::kCouple || numbers_of(job) <= kLargestForOneBlock) return 1;
  return smaller(smaller(numbers_of(job) / kLeastInPiece, kMostPieces),
                 ceil_div(kSurveyingBlocks, job.count));
}

template <class C>
void launch_matrices(const MatrixJob& job, char* scratch, const Launch& launch) {
  if (job.step == MatrixStep::kCouple) {
    const int64_t size = job.result.rows, bands = ceil_div(size, kBand);
    return start("couple", couple_vectors<C>,
                 ceil_div(job.count * bands * size * kInColumn, kThreads), kThreads, launch, job,
                 Extent::of(size), Extent::of(bands));
  }
  const int64_t numbers = numbers_of(job), pieces = pieces_of(job);
  if (numbers <= kLargestForOneThread)
    return start("matrices", matrices_by_thread<C>, ceil_div(job.count, kThreads), kThreads, launch,
                 job, launch.counts);
  // In a large batch a thread takes more numbers, over which it spreads the cost of joining.
  const int64_t in_thread = job.count < kSurveyingBlocks ? 8 : 32;
  const int threads = smaller<int64_t>(ceil_div(numbers, in_thread * kWarp) * kWarp, kThreads);
  Sharing<C> sharing = {Extent::of(pieces), reinterpret_cast<Survey<C>*>(scratch), 0, 1};
  while (sharing.lanes < kWarp && sharing.lanes * 16 < job.factors.rows) sharing.lanes *= 2;
  start("large matrices", large_matrices<C>, job.count * pieces, threads, launch, job, sharing,
        launch.counts);
  if (pieces == 1) return;
  // Asking a pivot takes a whole team.
  const int64_t repairing =
      job.factors.data ? 1 : smaller(pieces, ceil_div(kRepairingBlocks, job.count));
  sharing.pieces = Extent::of(repairing), sharing.surveyed = pieces;
  start("repair matrices", large_matrices<C>, job.count * repairing, threads, launch, job, sharing,
        launch.counts);
}

}  // namespace

int64_t scratch_bytes(const MatrixJob& job) {
  const int64_t pieces = pieces_of(job);
  return pieces == 1 ? 0 : job.count * pieces * sizeof(Survey<double>);
}

void run(const MatrixJob& job, char* scratch, const Launch& launch) {
  (job.dtype == DType::kFloat64 ? launch_matrices<double> : launch_matrices<float>)(job, scratch,
                                                                                    launch);
}

}  // namespace numguard::cuda
