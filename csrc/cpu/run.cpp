// How each job is split between threads. Results never depend on which thread is faster.
#include <algorithm>
#include <array>
#include <mutex>
#include <numeric>

#include "cpu/cpu.h"

#if NG_OPENMP
#include <omp.h>
#endif

namespace numguard::cpu {
namespace {

// Waking a thread costs about as much as streaming this many bytes.
constexpr int64_t kBytesPerThread = 64 * 1024;
constexpr Span kWholeTable = {INT64_MIN, INT64_MAX};

int shares_for(int64_t count, int64_t bytes_each, int threads) {
  return std::clamp<double>(1.0 * count * bytes_each / kBytesPerThread, 1, std::max(threads, 1));
}

// Boundaries are multiples of `unit`, which keeps packs whole and cache lines unshared.
Span share_of(int64_t count, int share, int shares, int64_t unit = 1) {
  const int64_t each = ceil_div(ceil_div(count, shares), unit) * unit;
  return {std::min(count, each * share), std::min(count, each * (share + 1))};
}

template <class Body>
void for_each_share(int shares, int threads, Body&& body) {
  if (shares == 1) return body(0);
  // Always the whole team: OpenMP ends and restarts threads whenever the team's size changes.
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int share = 0; share < shares; ++share) body(share);
}

template <class Body>
Counts count_over_shares(int shares, int threads, Body&& body) {
  Counts total;
  std::mutex joining;
  for_each_share(shares, threads, [&](int share) {
    Counts own;
    body(share, own);
    if (own.total() == 0) return;
    const std::lock_guard<std::mutex> held(joining);
    total.join(own);
  });
  return total;
}

// Runs `loop(job, span, counts)` over even shares of `count` steps.
template <class Job, class Loop>
Counts spread(Loop loop, const Job& job, int64_t count, int64_t bytes_each, int threads) {
  const int shares = shares_for(count, bytes_each, threads);
  return count_over_shares(shares, threads, [&](int share, Counts& counts) {
    const Span span = share_of(count, share, shares, count >= 1024 * shares ? 64 : 1);
    if (span.begin < span.end) loop(job, span, counts);
  });
}

// Splits a list by bytes, not by tensor, and calls `body(share, tensor, span of its elements)`.
class ListShares {
 public:
  ListShares(const TensorList& list, int threads) : list_(list), threads_(threads) {
    for (int64_t i = 0; i < list.count; ++i) total_ += cost(list.tensors[i]);
    shares_ = shares_for(total_, 1, threads);
  }

  int count() const { return shares_; }

  template <class Body>
  void run(Body&& body) const {
    for_each_share(shares_, threads_, [&](int share) {
      const Span bytes = share_of(total_, share, shares_, 64);
      int64_t start = 0;
      for (int64_t i = 0; i < list_.count && start < bytes.end; start += cost(list_.tensors[i++])) {
        const ScanTensor& tensor = list_.tensors[i];
        const int shift = __builtin_ctz(tensor.item_size());
        const auto element = [&](int64_t byte) {
          return std::clamp<int64_t>((byte - start) >> shift, 0, tensor.count);
        };
        const Span span = {element(bytes.begin), element(bytes.end)};
        if (span.begin < span.end) body(share, tensor, span);
      }
    });
  }

 private:
  static int64_t cost(const ScanTensor& tensor) { return tensor.count * tensor.item_size() + 512; }

  const TensorList& list_;
  int threads_, shares_;
  int64_t total_ = 0;
};

struct alignas(64) OwnLine {
  NormSum sum;
};

// Two threads must never write one row, and each row must take its writes in order.
Counts scatter(const IndexJob& job, int threads) {
  const auto& loop = job.loop;
  const int shares = job.few ? 1 : shares_for(loop.count, job.row_bytes + 16, threads);
  for (int dim = loop.ndim - 1; shares > 1 && dim >= 0; --dim) {
    const int64_t size = loop.extent[dim].size;
    if (loop.stride[dim][kTable] == 0 || (dim == 0 && size < 32)) continue;
    // No index moves a row along this dimension, so threads can take slices of it.
    return count_over_shares(shares, threads, [&](int share, Counts& counts) {
      const Span span = share_of(size, share, shares, dim == 0 ? 16 : 1);
      IndexJob slice = job;
      slice.loop.extent[dim] = Extent::of(span.end - span.begin);
      slice.loop.count = loop.count / size * (span.end - span.begin);
      for (int k = 0; k < kIndex + job.indices; ++k)
        slice.data[k] += span.begin * loop.stride[dim][k];
      isa().index(slice, {0, slice.loop.count}, kWholeTable, counts);
    });
  }
  // Otherwise each thread reads every index and writes its own part of the table. That pays only
  // if a row costs much more than an index.
  const int owners =
      job.table_stride[0] > 0 ? std::clamp<int64_t>(job.row_bytes / 32, 1, shares) : 1;
  return count_over_shares(owners, threads, [&](int owner, Counts& counts) {
    const Span rows = share_of(job.size[0], owner, owners);
    const Span owned = {owner == 0 ? INT64_MIN : rows.begin * job.table_stride[0],
                        owner + 1 == owners ? INT64_MAX : rows.end * job.table_stride[0]};
    isa().index(job, {0, loop.count}, owned, counts);
    if (owner > 0) counts = {};
  });
}

struct PlainTally {
  Counts& counts;
  int64_t position = 0;

  void add(Reason reason, bool happened) {
    if (happened) counts.add(reason, 1), counts.note(position);
  }
};

#if NG_OPENMP
double add_up(const RowTeam& team, double part) {
  team.parts[omp_get_thread_num()] = part;
#pragma omp barrier
  const double total = std::accumulate(team.parts, team.parts + omp_get_num_threads(), 0.0);
#pragma omp barrier
  return total;
}

// One long row, as a whole loss is. Every thread gets the same sums, and so takes the same
// branches.
Counts run_as_team(const RowJob& job, int threads) {
  std::vector<double> parts(threads);
  const RowTeam team = {job.length, parts.data(), add_up};
  Counts total;
#pragma omp parallel num_threads(threads)
  {
    const bool leads = omp_get_thread_num() == 0;
    const Span span = share_of(job.length, omp_get_thread_num(), omp_get_num_threads(), 64);
    RowJob piece = job;
    piece.team = &team, piece.length = span.end - span.begin;
    for (int k = 0; k < kRowOperands; ++k) piece.data[k] += span.begin * job.step[k];
    Counts ignored;
    double unused;
    if (!leads && !job.backward)
      piece.data[kRowOut] = reinterpret_cast<char*>(&unused), piece.data[kRowMask] = nullptr;
    isa().rows(piece, {0, 1}, leads ? total : ignored);
  }
  return total;
}
#endif

}  // namespace

Counts run(const SampleJob& job, int threads) {
  const int64_t places = job.places.count, bytes_each = 16 * (job.channels + int64_t{2});
  const auto all_channels = [](const SampleJob& job, Span span, Counts& counts) {
    isa().sample(job, span, {0, job.channels}, counts);
  };
  if (!job.data[kByImage]) return spread(all_channels, job, places, bytes_each, threads);
  // Samples may share a pixel, so one thread adds up a channel of an image's gradient. Few images
  // are cut into groups of channels, and the grid's gradient then takes a pass of its own.
  const int shares = shares_for(places, 2 * bytes_each, threads);
  const int64_t groups = std::clamp<int64_t>(shares / job.images, 1, job.channels);
  const int64_t places_each = places / job.images;
  SampleJob for_image = job, for_grid = job;
  for_grid.data[kByImage] = nullptr;
  if (groups > 1) for_image.by_grid = nullptr;
  Counts total = count_over_shares(shares, threads, [&](int share, Counts& counts) {
    const Span images = share_of(job.images, share / groups, shares / groups);
    const Span channels = share_of(job.channels, share % groups, groups);
    if (channels.begin == channels.end) return;
    isa().sample(for_image, {images.begin * places_each, images.end * places_each}, channels,
                 counts);
  });
  if (groups > 1 && job.by_grid) total.join(run(for_grid, threads));
  return total;
}

Counts run(const ElementwiseJob& job, int threads) {
  return spread(isa().elementwise, job, job.loop.count, 12, threads);
}

Counts run(const RowJob& job, int threads) {
#if NG_OPENMP
  if (job.rule == RowRule::kMean && job.rows.count == 1 && shares_for(job.length, 2, threads) > 1)
    return run_as_team(job, threads);
#endif
  return spread(isa().rows, job, job.rows.count, 8 * job.length + 8, threads);
}

Counts run(const FixedJob& job, int threads) {
  return spread(isa().fixed, job, job.rows.count, 32, threads);
}

Counts run(const SmallJob& job, int threads) {
  return spread(isa().small_matrices, job, job.count, 256, threads);
}

Counts run(const MatrixJob& job, int threads) {
  const auto each = [](const MatrixJob& shared, Span span, Counts& counts) {
    const MatrixJob job = shared;  // a copy that the stores cannot alias
    PlainTally tally{counts};
    for (int64_t item = span.begin; item < span.end; ++item) {
      job.dtype == DType::kFloat64 ? job.run<double>(item, OneThread{}, tally)
                                   : job.run<float>(item, OneThread{}, tally);
    }
  };
  return spread(each, job, job.count, 16 * job.result.rows * job.result.columns, threads);
}

Counts run(const FoldJob& job, int threads) {
  const auto solve = [](const FoldJob& job, Span span, Counts&) {
    for (int64_t camera = span.begin; camera < span.end; ++camera) job.solve(camera);
  };
  return spread(solve, job, job.cameras, 4096, threads);
}

Counts run(const CoordinateJob& job, int threads) {
  return spread(isa().coordinates, job, job.count, 128 + job.row_bytes, threads);
}

Counts run(const IndexJob& job, int threads) {
  if (job.move != Move::kCheck && job.move != Move::kGather) return scatter(job, threads);
  const auto loop = [](const IndexJob& job, Span span, Counts& counts) {
    isa().index(job, span, kWholeTable, counts);
  };
  return spread(loop, job, job.loop.count, job.move == Move::kCheck ? 8 : job.row_bytes + 16,
                threads);
}

Counts run(const ProjectJob& job, int threads) {
  if (job.points < 2 * isa().lanes && job.cameras > 1) {
    return spread(isa().project_cameras, job, job.cameras, 64 * job.points + 64, threads);
  }
  // Few cameras are cut into pieces, whose gradients are then added in order.
  const int shares = shares_for(job.cameras * job.points,
                                job.backward || job.form.lens != kNoLens ? 32 : 8, threads);
  const int pieces = job.cameras % shares == 0 || job.cameras >= 8 * shares ? 1 : shares;
  using Sums = std::array<double, kSlots>;
  std::vector<Sums> partial(pieces > 1 ? job.cameras * pieces : 0);
  const auto store = [&](int64_t camera, const Sums& sums, Counts& counts) {
    for (int i = 0; job.form.camera_gradients && i < kSlots; ++i) {
      job.in_double
          ? job.store_slot_gradient<double>(camera, i, sums[i], sums[kIncomingProbe], counts)
          : job.store_slot_gradient<float>(camera, i, sums[i], sums[kIncomingProbe], counts);
    }
  };
  Counts total = count_over_shares(shares, threads, [&](int share, Counts& counts) {
    const Span tasks = share_of(job.cameras * pieces, share, shares);
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      Sums sums = {};
      isa().project_points(job, task / pieces, share_of(job.points, task % pieces, pieces, 64),
                           sums.data(), counts);
      pieces > 1 ? void(partial[task] = sums) : store(task, sums, counts);
    }
  });
  for (int64_t camera = 0; pieces > 1 && camera < job.cameras; ++camera) {
    Sums sums = {};
    for (int piece = 0; piece < pieces; ++piece) {
      for (int i = 0; i < kSlots; ++i) sums[i] += partial[camera * pieces + piece][i];
    }
    store(camera, sums, total);
  }
  return total;
}

std::vector<Finding> scan(const TensorList& list, const ScanEffects& effects, int threads,
                          NormSum* squares) {
  const ListShares shares(list, threads);
  std::vector<std::vector<Finding>> by_share(shares.count());
  std::vector<OwnLine> sums(squares ? shares.count() : 0);
  shares.run([&](int share, const ScanTensor& tensor, Span span) {
    Finding finding = {tensor.place, {}, kLastIndex};
    // A piece is still in the cache when it is read again for its squares.
    for (int64_t piece = squares ? 16384 : span.end; span.begin < span.end; span.begin += piece) {
      const Span part = {span.begin, std::min(span.begin + piece, span.end)};
      isa().scan(tensor, list.loops, effects, part, finding);
      if (squares) isa().total_norm(tensor, list.loops, Order::kTwo, part, sums[share].sum);
    }
    if (finding.first == kLastIndex) return;
    for (int64_t& count : finding.count)
      count *= tensor.loop < 0 ? 1 : list.loops[tensor.loop].repeats;
    by_share[share].push_back(finding);
  });
  for (const OwnLine& share : sums) squares->add(Order::kTwo, share.sum);
  std::vector<Finding> findings;
  for (const auto& share : by_share) {
    for (const Finding& finding : share) {
      if (findings.empty() || findings.back().place != finding.place) {
        findings.push_back(finding);
        continue;
      }
      for (int kind = 0; kind < kFinite; ++kind) findings.back().count[kind] += finding.count[kind];
      findings.back().first = std::min(findings.back().first, finding.first);
    }
  }
  if (effects.verdict && !findings.empty()) *effects.verdict = false;
  return findings;
}

void measure(const TensorList& list, SizeBits* sizes, int threads) {
  ListShares(list, threads).run([&](int, const ScanTensor& tensor, Span span) {
    const SizeBits size = isa().measure(tensor, list.loops, span);
    // Threads end together, and with a lock one of them would go to sleep.
    for (SizeBits seen = 0; seen < size;) {
      if (__atomic_compare_exchange_n(sizes + tensor.place, &seen, size, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED))
        break;
    }
  });
}

NormSum total_norm(const TensorList& list, Order order, int threads) {
  const ListShares shares(list, threads);
  std::vector<OwnLine> by_share(shares.count());
  shares.run([&](int share, const ScanTensor& tensor, Span span) {
    isa().total_norm(tensor, list.loops, order, span, by_share[share].sum);
  });
  NormSum total = {};
  for (const OwnLine& share : by_share) total.add(order, share.sum);
  return total;
}

}  // namespace numguard::cpu
