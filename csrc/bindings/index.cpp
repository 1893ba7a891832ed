// Reads, writes and checks. Their options start with dim, wrap_negative and padding_idx.
//
//   read   then fill     inputs: the table and the indices
//   write  then reduce   inputs: the table, the source and the indices
//   check  dim is each index's size, or None if input 0 has one for each element; then the indices
#include <memory>

#include "bindings/target.h"

namespace numguard::bindings {
namespace {

// A vector picks slices, as in index_select. With kPoints the one index has the shape of what is
// moved, as in gather. With kSlices the indices' shape stands where the indexed dimensions were.
enum Form { kVector, kPoints, kSlices };

using IndexPlan = Plan<kIndexOperands>;

bool is_short_float(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
bool is_short(const View& view) { return view.parts == 1 && is_short_float(view.dtype); }
bool is_single(const View& view) { return view.parts == 1 && view.dtype == DType::kFloat32; }

// How many sums of a row lie outside its slot.
int64_t sums_apart(const IndexJob& job) { return job.row_bytes > 2 ? job.row_bytes / 2 : 0; }

// Whether `FewSums` takes well less memory than a twin. Then it is faster.
bool suits_few_sums(const IndexJob& job, const View& table) {
  const int64_t bytes =
      FewSums::kSlotsPerPosition * sizeof(FewSums::Slot) + sums_apart(job) * sizeof(float);
  return job.loop.count < INT32_MAX && job.loop.count * bytes < 3 * table.count;
}

// Some indices, broadcast together, and the sizes that bound them.
class Indices {
 public:
  Shape shape;
  IndexJob job = {};
  View views[kMaxIndices];  // with no data for a Python int

  Indices(const Call& call, int first) {
    job.indices = call.inputs - first;
    decline_unless(job.indices > 0 && job.indices <= kMaxIndices);
    const bool pads = !call.option(2).is_none();
    job.rule = {as_flag(call.option(1)), call.clips, pads, pads ? as_integer(call.option(2)) : 0};
    for (int k = 0; k < job.indices; ++k) {
      if (!is_plain_tensor(call.input(first + k))) {
        decline_unless(k > 0);
        job.constant[k] = as_integer(call.input(first + k));
        continue;
      }
      const View& index = views[k] = view(call.input(first + k));
      decline_unless((index.dtype == DType::kInt64 || index.dtype == DType::kInt32) &&
                     index.device == views[0].device);
      job.data[kIndex + k] = index.data, job.is_int64[k] = index.dtype == DType::kInt64;
      shape.broadcast(index);
    }
  }

  // Lines them up with the dimensions that the plan has so far.
  void attach(IndexPlan& plan) const {
    for (int k = 0; k < job.indices; ++k) plan.broadcast(kIndex + k, views[k]);
  }

  // Counts the bad ones, and writes `mask` if it has data. `sizes` may have one for each element.
  void check(Target& target, const View& mask, const View& sizes = View()) const {
    if (shape.elements() == 0) return;
    IndexJob own = job;
    IndexPlan plan;
    for (int dim = 0; dim < shape.ndim; ++dim) plan.add(shape.shape[dim]);
    attach(plan);
    plan.broadcast(kSizes, sizes), own.data[kSizes] = sizes.data;
    plan.broadcast(kMask, mask), own.data[kMask] = mask.data;
    own.move = Move::kCheck;
    // An index that was expanded is read once, and counted as often as it stands.
    own.weight = plan.take_innermost(
        [](const IndexPlan::Dim& dim) { return dim.stride == decltype(dim.stride){}; });
    own.loop = plan.loop();
    target.run(own, shape.elements());
  }

  void defer(Target& target, const View& sizes = View()) const {
    if (!target.defers() || shape.elements() == 0) return;
    Probes probes(shape);
    for (int k = 0; k < job.indices; ++k)
      views[k].data ? probes.add(views[k]) : probes.add(job.constant[k]);
    for (int k = 0; k < job.indices; ++k) sizes.data ? probes.add(sizes) : probes.add(job.size[k]);
    probes.add(int64_t{job.rule.wrap}), probes.add(int64_t{job.rule.has_padding}),
        probes.add(job.rule.padding);
    target.defer(probes.job());
  }
};

// Indices beside the shape of the table that they address.
class Addressing : public Indices {
 public:
  int dim;
  Form form;
  Shape flat;  // of what is read, or is to be written

  Addressing(const Call& call, int first, const Shape& table)
      : Indices(call, first), form(Form(call.op.rule)) {
    const int64_t given = as_integer(call.option(0));
    decline_unless(given >= -table.ndim && given < table.ndim);
    dim = given < 0 ? given + table.ndim : given;
    decline_unless(dim + job.indices <= table.ndim);
    // Gradients, which are quiet, may come from any slices.
    decline_unless(form != kVector || call.quiet || (job.indices == 1 && shape.ndim == 1));
    for (int k = 0; k < job.indices; ++k) {
      job.size[k] = table.shape[dim + k];
      decline_unless(job.size[k] > 0 || !call.clips || call.quiet);  // there is nothing to clip to
    }
    if (form != kPoints) {
      flat.append(table.shape, table.shape + dim)
          .append(shape.shape, shape.end())
          .append(table.shape + dim + job.indices, table.end());
      return;
    }
    flat = shape;
    decline_unless(job.indices == 1 && shape.ndim == table.ndim);
    for (int i = 0; i < table.ndim; ++i)
      decline_unless(i == dim || shape.shape[i] <= table.shape[i]);
  }

  // Declines here or not at all, so that nothing is left half done.
  IndexJob plan_move(const Target& target, Move move, const View& table, const View& moved) const {
    IndexJob own = job;
    own.move = move;
    const bool mixes =
        (is_short(table) && is_single(moved)) || (is_single(table) && is_short(moved));
    decline_unless(moved.has_shape_of(flat) &&
                   (move == Move::kWideSum ? mixes : moved.has_dtype_of(table)));
    target.claim(table), target.claim(moved), target.claim(views[0]);
    if (move != Move::kGather) require_plain_write(target, move, table, moved);
    const int index_end = form == kPoints ? flat.ndim : dim + shape.ndim,
              shift = table.ndim - flat.ndim;
    IndexPlan plan;
    for (int i = 0; i < index_end; ++i) plan.add(flat.shape[i]);
    attach(plan);
    for (int i = index_end; i < flat.ndim; ++i) plan.add(flat.shape[i]);
    for (int i = 0; i < flat.ndim; ++i) {
      plan[i].stride[kFlat] = moved.stride[i];
      const bool is_indexed = form == kPoints ? i == dim : i >= dim && i < index_end;
      if (!is_indexed) plan[i].stride[kTable] = table.stride[i < dim ? i : i + shift];
    }
    const int64_t row = plan.take_innermost([&](const IndexPlan::Dim& inner) {
      return std::all_of(inner.stride.begin() + kIndex, inner.stride.end(),
                         [](int64_t stride) { return stride == 0; }) &&
             inner.stride[kTable] == table.item_size && inner.stride[kFlat] == moved.item_size;
    });
    own.loop = plan.loop();
    if (moved.count == 0) own.loop.count = 0;
    own.data[kTable] = table.data, own.data[kFlat] = moved.data;
    for (int k = 0; k < job.indices; ++k) own.table_stride[k] = table.stride[dim + k];
    own.row_bytes = row * table.item_size, own.item_size = table.item_size / table.parts,
    own.dtype = moved.dtype;
    // The move can count if its first positions meet each index exactly once. On the CPU, where a
    // check costs no launch, those must be all its positions.
    const int64_t weight = form == kPoints ? row : 1;
    const int64_t outer =
        form == kPoints || !target.on_gpu() ? 1 : Shape(flat.shape, flat.shape + dim).elements();
    if (moved.count > 0 && own.loop.count * weight == outer * shape.elements())
      own.weight = weight, own.counted = own.loop.count / outer;
    if constexpr (kWithCuda) decline_unless(!target.on_gpu() || cuda::can_run(own));
    return own;
  }

  static void run(Target& target, IndexJob move, bool counts) {
    if (!counts) move.weight = move.counted = 0;
    if (move.loop.count > 0) target.run(move, move.loop.count * move.row_bytes / move.item_size);
    if (!counts && move.move != Move::kGather) target.mark_dirty(false);  // nothing to wait for
  }

  // Plans a write to `tensor`, and has `body(job)` run it. See Note [Wide sums].
  template <class Body>
  void write(Target& target, Move move, py::handle tensor, const View& table, const View& moved,
             Body&& body) const {
    if (!is_short(table) || (move != Move::kSum && move != Move::kWideSum)) {
      // The reference takes a 16-bit product or complex sum, in float32.
      decline_unless(!is_short_float(table.dtype) ||
                     (move != Move::kSum && move != Move::kProduct));
      return body(plan_move(target, move, table, moved));
    }
    IndexJob direct = plan_move(target, move, table, moved);
    if (!target.on_gpu() && suits_few_sums(direct, table)) {
      const uint64_t capacity = FewSums::kSlotsPerPosition * direct.loop.count;
      const auto slots = std::make_unique<FewSums::Slot[]>(capacity);
      const std::unique_ptr<float[]> sums(new float[direct.loop.count * sums_apart(direct)]);
      FewSums few = {slots.get(), capacity, sums.get(), 0, table.dtype};
      direct.few = &few;
      return body(direct);
    }
    decline_unless(!py::type::handle_of(tensor).is(torch.ForeignArray));
    const bool is_few = target.on_gpu() && table.is_contiguous() && moved.count * 8 < table.count;
    const py::object detached = tensor.attr("detach")();
    const py::object twin = empty_like(detached, dtype_object(DType::kFloat32));
    const View wide = target.output(twin);
    if (!is_few) twin.attr("copy_")(detached);
    IndexJob sum = plan_move(target, is_short(moved) ? Move::kWideSum : Move::kSum, wide, moved);
    sum.twin = sum.data[kTable], sum.real_table = table.data;
    IndexJob copy = sum;
    copy.dtype = table.dtype;
    if (is_few) copy.move = Move::kWiden, run(target, copy, false);
    body(sum);
    if (is_few) return copy.move = Move::kNarrow, run(target, copy, false);
    detached.attr("copy_")(twin);
  }

  // Runs the move, and counts its bad indices or has them raised.
  py::object run_checked(const Call& call, Target& target, const IndexJob& move,
                         py::handle like) const {
    const py::object mask =
        call.with_mask ? new_empty(like, shape, dtype_object(DType::kBool)) : py::object();
    // Whatever may raise, a warning too, comes before the first write.
    const bool checks_apart =
        mask || (!call.quiet && (!move.weight || (move.move != Move::kGather && call.waits())));
    if (checks_apart) check(target, target.output(mask));
    const bool settles_first = checks_apart && move.move != Move::kGather;
    if (settles_first) call.settle(target.take());
    run(target, move, !checks_apart && !call.quiet);
    if (!settles_first) {
      Counts counts = target.take();
      // The CPU's moves only count.
      if (counts.total() && !counts.first && call.explains())
        check(target, View()), counts = target.take();
      call.settle(counts);
    }
    defer(target);
    return mask;
  }

 private:
  void require_plain_write(const Target& target, Move move, const View& table,
                           const View& source) const {
    const bool computable = is_arithmetic_float(table.dtype) ||
                            (table.dtype >= DType::kInt64 && table.dtype <= DType::kBool);
    decline_unless(move == Move::kAssign ||
                   (computable && (table.parts == 1 || move == Move::kSum)));
    // The reference reads everything before it writes, so it can take operands that overlap.
    const auto meets_table = [&](const View& other) { return table.may_overlap(other); };
    decline_unless(!table.may_overlap_itself() && !meets_table(source) &&
                   std::none_of(views, views + job.indices, meets_table));
    // A GPU's atomics land in any order. torch has a sorting kernel for this mode.
    decline_unless(!target.on_gpu() || !ask(torch.is_deterministic));
  }
};

Move move_of(py::handle reduce, Form form) {
  if (reduce.is_none()) return Move::kAssign;
  if (is_text(reduce, NG_NAME("sum"))) return Move::kSum;
  if (is_text(reduce, NG_NAME("wide sum"))) return Move::kWideSum;
  if (is_text(reduce, NG_NAME("amax"))) return Move::kMax;
  if (is_text(reduce, NG_NAME("amin"))) return Move::kMin;
  decline_unless(form == kPoints && is_text(reduce, NG_NAME("prod")));
  return Move::kProduct;
}

Result read_forward(Call& call) {
  decline_unless(call.inputs > 1);
  const py::handle tensor = call.input(0);
  const View table = view(tensor);
  const Addressing at(call, 1, table);
  Target target(table.device, &call);
  Result result = {new_empty(tensor, at.flat)};
  IndexJob move = at.plan_move(target, Move::kGather, table, target.output(result.value));
  read_fill(call, call.option(3), tensor, table, move.fill);
  result.mask = at.run_checked(call, target, move, tensor);
  if (call.wanted) call.kept = table.as_tuple();
  return result;
}

void read_backward(Call& call, py::handle gradient, Gradients& found) {
  Shape shape;
  for (const py::handle size : call.kept) shape.append(as_integer(size));
  call.quiet = true;
  const Addressing at(call, 1, shape);
  const View incoming = view(gradient);
  Target target(incoming.device, &call);
  found[0] = target.zeros(gradient, shape);
  at.write(target, Move::kSum, found[0], fresh_view(found[0]), incoming,
           [&](const IndexJob& sum) { at.run(target, sum, false); });
}

Result write_forward(Call& call) {
  decline_unless(call.inputs > 2);
  const py::handle tensor = call.input(0);
  const View table = view(tensor);
  const Addressing at(call, 2, table);
  const Move kind = move_of(call.option(3), at.form);
  decline_unless(is_writable(tensor) && !(call.wanted && kind == Move::kProduct));
  if (call.wants(0)) {
    const py::object base = attribute(tensor, NG_NAME("_base"));
    decline_unless(attribute(base.is_none() ? tensor : base, NG_NAME("is_leaf")).ptr() == Py_False);
  }
  py::object source_tensor = share(call.input(1));
  const bool is_number = !is_plain_tensor(source_tensor);
  if (is_number) {
    const double number = as_number(source_tensor);
    decline_unless(at.form == kPoints && table.is_real_float() && !call.wanted &&
                   std::abs(number) <= range_of<double>(table.dtype).largest);
    source_tensor = tensor.attr("new_full")(py::tuple(), number);
  }
  View source = is_number ? view(source_tensor).expanded(at.flat) : view(source_tensor);
  if (at.form == kPoints && source.ndim == at.flat.ndim && !call.wanted) {  // it may be larger
    for (int i = 0; i < source.ndim; ++i)
      source.shape[i] = std::min(source.shape[i], at.flat.shape[i]);
    source.count = source.elements();
  }
  Target target(table.device, &call);
  // The gradient of an extreme needs to know who won.
  call.keeps_source = kind == Move::kMax || kind == Move::kMin;
  py::object mask;
  at.write(target, kind, tensor, table, source, [&](const IndexJob& move) {
    if (call.is_eager && call.wanted)
      call.kept = call.keeps_source ? tensor.attr("detach")().attr("clone")() : py::none();
    mask = at.run_checked(call, target, move, tensor);
  });
  if (!call.wanted) invoke(torch.increment_version, py::make_tuple(tensor));
  return {share(tensor), mask};
}

void write_backward(Call& call, py::handle gradient, Gradients& found) {
  call.quiet = true;
  const View incoming = view(gradient);
  const Addressing at(call, 2, incoming);
  const Move kind = move_of(call.option(3), at.form);
  decline_unless(kind == Move::kSum || kind == Move::kAssign);
  Target target(incoming.device, &call);
  if (call.wants(1)) {
    found[1] = new_empty(gradient, at.flat);
    at.run(target, at.plan_move(target, Move::kGather, incoming, target.output(found[1])), false);
  }
  if (!call.wants(0)) return;
  found[0] = kind == Move::kSum ? share(gradient) : gradient.attr("clone")();
  if (kind == Move::kSum) return;
  const py::object zero = target.zeros(gradient, Shape());
  at.run(target,
         at.plan_move(target, kind, fresh_view(found[0]), fresh_view(zero).expanded(at.flat)),
         false);
}

Result check_forward(Call& call) {
  decline_unless(call.inputs > 1);
  Indices indices(call, 1);
  Target target(indices.views[0].device, &call);
  View sizes;
  if (call.input(0).is_none()) {
    const py::handle given = call.option(0);
    decline_unless(is_sequence(given) &&
                   PySequence_Fast_GET_SIZE(given.ptr()) == indices.job.indices);
    for (int k = 0; k < indices.job.indices; ++k)
      indices.job.size[k] =
          std::max<int64_t>(as_integer(PySequence_Fast_GET_ITEM(given.ptr(), k)), 0);
  } else {
    sizes = target.input(call.input(0)).expanded(indices.shape);
    decline_unless(sizes.dtype == DType::kInt64 && indices.job.indices == 1);
  }
  Result result = {share(call.input(1))};
  if (call.with_mask)
    result.mask = new_empty(call.input(1), indices.shape, dtype_object(DType::kBool));
  indices.check(target, target.output(result.mask), sizes);
  call.settle(target.take());
  indices.defer(target, sizes);
  return result;
}

}  // namespace

const Family kRead = {"read", 4, read_forward, read_backward, {"vector", "points", "slices"}};
const Family kWrite = {"write", 4, write_forward, write_backward, {"vector", "points"}};
const Family kCheck = {"check", 3, check_forward, nullptr, {}};

}  // namespace numguard::bindings
