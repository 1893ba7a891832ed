// A guarded step on the CPU.
#include <cstring>

#include "cpu/cpu.h"

namespace numguard::cpu {
namespace {

template <class Body>
void for_each_number(const ScanTensor& tensor, const ScanLoop* loops, Body&& body) {
  for (int64_t i = 0; i < tensor.count; ++i) {
    int64_t offset[2] = {i * tensor.item_size()};
    if (!tensor.dense) loops[tensor.loop].locate(i, offset);
    body(load_float<double>(tensor.data + offset[0], tensor.dtype));
  }
}

bool is_mask(const TensorList& list, int place) {
  Contents contents = {};
  for_each_number(*list.part(place, place + 1).tensors, list.loops,
                  [&](double number) { contents.add(number); });
  return contents.is_mask();
}

}  // namespace

std::vector<Finding> check_step(const TensorList& list, const CheckJob& job, int threads) {
  StepSums sums = {};
  std::vector<Finding> findings;
  const auto check = [&](int begin, int end, double factor, bool measures) {
    ScanEffects effects = ScanEffects();
    effects.number = factor, effects.huge = job.huge, effects.loss_scale = job.scale;
    NormSum* const squares = measures ? &sums.squares : nullptr;
    for (const Finding& each : scan(list.part(begin, end), effects, threads, squares)) {
      if (job.is_buffer(each.place) && is_mask(list, each.place)) continue;
      job.note_fault(each.place), findings.push_back(each);
    }
  };
  check(0, job.first_gradient, 1, false);
  check(job.first_gradient, job.first_scaled, 1, job.measures_norm);
  if (job.scale) check(job.first_scaled, job.places, job.inverse_scale(), job.measures_norm);
  for (int place = job.first_gradient; place < job.places; ++place) job.note_if_huge(place);
  const TensorList terms = list.part(0, job.finds_spikes ? job.first_buffer : 0);
  for (const ScanTensor* term = terms.tensors; term < terms.tensors + terms.count; ++term)
    for_each_number(*term, list.loops, [&](double number) { sums.level += number / term->count; });
  job.conclude(sums);
  return findings;
}

void settle(const SettleJob& job, const std::vector<BufferPair>& buffers) {
  unsigned raised = 0;
  for (int rank = 0; rank < job.ranks; ++rank) raised |= job.raised_by(rank);
  const Decision decision(raised);
  job.conclude(decision);
  for (const BufferPair& each : buffers) {
    decision.roll_back ? memcpy(each.live, each.good, each.bytes)
                       : memcpy(each.good, each.live, each.bytes);
  }
}

}  // namespace numguard::cpu
