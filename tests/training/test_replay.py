"""`watch` runs a skipped step again under `trace`, and otherwise changes nothing."""

import copy
import gc
import linecache
import math
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import numguard
from numguard.training.replay import rounds
from tests.training.runs import assert_identical, kind, make_batch, make_guard, snapshot

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=[{}, {"fused": True, "defer": True}], ids=["host", "deferred"])
def guard(request):
    return make_guard(**request.param)


def learn(guard, index, depth=1.0, model=None):
    guard.model.zero_grad()
    outputs = (model or guard.model)(make_batch(index)[0])
    loss = (outputs / depth).square().mean()  # origin
    loss.backward()
    return guard.step(loss)


def state(guard):
    return snapshot(guard.model, guard.optimizers[0])


def is_traced():
    return torch._C._len_torch_dispatch_stack() > 0


def assert_named(incident, step, op="div"):
    origin = incident.origin
    assert (incident.step, incident.reproduced, origin.op, origin.step) == (
        step,
        True,
        op,
        step - 1,
    )
    assert linecache.getline(origin.filename, origin.lineno).rstrip().endswith("# origin")


def twin_of(guard):
    return make_guard(fused=guard._options.defer or None, defer=guard._options.defer)


@pytest.mark.parametrize("backend", [numguard.build_info()["cpu_isa"], "cuda"])
def test_a_late_fault_is_named_with_no_step_before_it_traced(guard, caplog, is_short):
    traced, late = [], 100 if is_short else 5000
    for step in guard.watch(range(1, late + 3)):
        if is_traced():
            traced.append((step, guard.replaying))
        learn(guard, step % 8, depth=float(step != late))
    assert traced == [(late, True)] and not guard.replaying
    assert_named(*guard.incidents, late)
    assert (guard.steps, guard.skipped_steps, guard.incidents[0].cause) == (late + 2, 1, "loss")
    assert guard.incidents[0].report.bad[0].name == "loss"
    assert f"step {late} went bad again" in caplog.text and "# origin" in caplog.text


@pytest.mark.parametrize("items", [list, iter, lambda steps: (each for each in steps)])
@pytest.mark.parametrize("bad", [0, 3, 4])
@pytest.mark.each_value_once
def test_the_first_and_the_last_step_are_replayed_too(guard, bad, items):
    new = [
        step
        for step in guard.watch(items(range(5)))
        if learn(guard, step, float(step != bad)).step and not guard.replaying
    ]
    assert new == [0, 1, 2, 3, 4] and guard.steps == 5
    assert_named(*guard.incidents, bad + 1)


class Sampler:
    def __init__(self):
        self.generator = torch.Generator(kind()).manual_seed(5)


def test_every_generator_draws_again_what_it_drew(guard):
    def train(guard, loop):
        random.seed(1), np.random.seed(2), torch.manual_seed(3)
        own, sampler, draws = np.random.default_rng(4), Sampler(), []
        for step in guard.watch(range(6)) if loop == "watched" else range(6):
            drawn = [random.random(), np.random.randn(), torch.rand(()).item(), own.random()]
            draws.append((step, *drawn, torch.rand((), generator=sampler.generator).item()))
            learn(guard, step, float(step != 2))
        return draws

    watched = train(guard, "watched")
    assert len(watched) > 6 and list(dict.fromkeys(watched)) == train(twin_of(guard), "plain")


def test_a_transient_fault_is_told_apart_and_stays_skipped(guard, caplog):
    unwatched, glitches = twin_of(guard), [0.0]
    for step in guard.watch(range(6)):
        learn(guard, step, glitches.pop() if step == 2 and glitches else 1.0)
    for step in range(6):
        learn(unwatched, step, float(step != 2))
    assert_identical(state(guard), state(unwatched))
    (incident,) = guard.incidents
    assert (incident.step, incident.reproduced, incident.origin) == (3, False, None)
    assert (guard.steps, guard.skipped_steps, guard.metrics()["recovered_steps"]) == (6, 1, 0)
    assert "step 3 was clean when replayed" in caplog.text and "hardware" in caplog.text


@pytest.mark.parametrize("differing", ["the model's inputs", "the loss", "the ops that make"])
def test_a_replay_of_another_step_says_what_differed_and_blames_no_hardware(guard, differing):
    count = 0
    for _ in guard.watch(range(5)):
        count += 1  # noqa: SIM113, since a replay is to move it on
        guard.model.zero_grad()
        loss = guard.model(input=make_batch(count if "inputs" in differing else 0)[0]).mean()
        if differing == "the loss":
            loss = loss + (guard.model[0].weight * (count != 3)).square().sum().sqrt()
        elif count == 3:
            loss = loss + (guard.model[0].weight * 0).sum().sqrt()
        loss.backward()
        guard.step(loss)
    (incident,) = guard.incidents
    assert incident.reproduced is False and guard.skipped_steps == 1
    assert f"but {differing}" in incident.note and "hardware" not in incident.note


def test_a_deferred_fault_is_replayed_with_its_own_weights_and_buffers():
    guard, seen = make_guard(fused=True, defer=True), {}
    for step in guard.watch(range(6)):
        seen.setdefault(step, []).append(state(guard)["model"])
        learn(guard, step, float(step != 2))
        if guard.replaying and step == 2:
            after_the_step = state(guard)["model"]  # as a checkpoint would save it
    assert_identical(*seen[2])
    assert_identical(after_the_step, seen[4][0])


def test_a_loop_that_prefetches_random_batches_trains_on_each_once(guard):
    def train(guard, items):
        torch.manual_seed(0)
        index, trained = int(torch.randint(100, ())), []
        for step in items:
            used, index = index, int(torch.randint(100, ()))
            learn(guard, used, float(step != 2))
            trained += [used] * (not guard.replaying)
        return trained, state(guard)

    assert_identical(train(guard, guard.watch(range(6))), train(twin_of(guard), range(6)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([4.0, 4.0]),
        lambda: torch.from_numpy(np.full(2, 4.0)),
        lambda: torch.full((2,), 4.0),
        lambda four=torch.full((2,), 4.0): copy.deepcopy(four),  # noqa: B008
        lambda four=torch.full((2,), 4.0): pickle.loads(pickle.dumps(four)),  # noqa: B008
    ],
)
@pytest.mark.each_value_once
def test_a_tensor_that_a_replay_has_made_keeps_what_was_written_to_it(guard, make):
    made = []
    for step in guard.watch(range(4)):
        made.append(make().div_(2))
        learn(guard, step, float(step != 2))
    assert len(made) > 4 and all(each.tolist() == [2, 2] for each in made)


def test_optimizers_that_step_inside_backward_are_replayed():
    model = make_guard().model
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(
            lambda parameter: (optimizers[parameter].step(), model.zero_grad())[1]
        )
    guard = numguard.protect(model, list(optimizers.values()))
    for step in guard.watch(range(4)):
        (model(make_batch(step)[0]) / float(step != 2)).sum().backward()  # origin
    guard.remove()
    assert_named(*guard.incidents, 2 * len(optimizers) + 1)
    assert not is_traced() and guard.skipped_steps == len(optimizers)


def test_the_callers_locals_are_left_as_they_were(guard):
    def train(rate=0.1):
        settings = locals()
        rate, items = 0.2, guard.watch(range(2))
        return dict(settings), rate, items

    assert train()[0] == {"rate": 0.1, "guard": guard}


def test_a_replay_that_replaces_parameters_says_so_and_they_still_train():
    points = {"xyz": nn.Parameter(torch.ones(2))}
    optimizer = torch.optim.SGD(points.values(), 0.1)
    guard = numguard.StepGuard(points, optimizer)
    for step in guard.watch(range(3)):
        (loss := (points["xyz"] / float(step != 1)).sum()).backward()
        guard.step(loss)
        optimizer.param_groups[0]["params"][0] = points["xyz"] = nn.Parameter(points["xyz"] + 0)
    assert "replaced parameters" in guard.incidents[0].note
    assert points["xyz"].tolist() == pytest.approx([0.8, 0.8])


@pytest.mark.parametrize("when", ["always", "if taken", "unless replaying"])
@pytest.mark.parametrize("is_transient", [False, True])
@pytest.mark.parametrize(
    "rate", [lambda: 0.01, lambda: torch.tensor(0.01, device="cpu")], ids=["float", "tensor"]
)
@pytest.mark.each_value_once
def test_a_scheduler_moves_once_for_each_step(guard, when, is_transient, rate):
    def train(guard, items, depths):
        guard.optimizers[0].param_groups[0]["lr"] = rate()
        scheduler = torch.optim.lr_scheduler.StepLR(guard.optimizers[0], 2, 0.5)
        for step in items:
            result = learn(guard, step, depths(step))
            moves = {"always": True, "unless replaying": not guard.replaying}
            if not result.skipped if when == "if taken" else moves[when]:
                scheduler.step()
        return state(guard), scheduler.last_epoch

    glitches = [0.0] * (1 if is_transient else 2)
    ours = train(
        guard, guard.watch(range(8)), lambda at: glitches.pop() if at == 3 and glitches else 1
    )
    assert_identical(ours, train(twin_of(guard), range(8), lambda at: at != 3))


def test_all_items_of_an_accumulation_are_replayed(guard):
    def train(guard, items):
        losses = []
        for index in items:
            outputs = guard.model(make_batch(index)[0])
            losses.append((outputs / float(index != 7)).square().mean())  # origin
            losses[-1].backward()
            if index % 3 == 2:
                guard.step(losses)
                guard.model.zero_grad()
                losses = []
        return state(guard), [each.grad for each in guard.model.parameters()]

    assert_identical(train(guard, guard.watch(range(11))), train(twin_of(guard), range(11)))
    assert_named(*guard.incidents, 3)


def test_a_step_whose_gradients_began_in_an_earlier_loop_is_not_replayed(guard):
    for epoch in (range(3), range(3, 8)):
        for index in guard.watch(epoch):
            loss = (guard.model(make_batch(index)[0]) / float(index != 2)).mean()
            loss.backward()
            if index % 2:
                guard.step(loss)
                guard.model.zero_grad()
    (incident,) = guard.incidents
    assert incident.reproduced is None and "earlier loop" in incident.note and guard.steps == 4


class Batch:
    def __init__(self, depth):
        self.depths = [depth]

    def to(self, device):
        return self


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda depth: {"depth": depth}, lambda item: item.pop("depth")),
        (lambda depth: (0, [{"depth": depth}]), lambda item: item[1].pop().pop("depth")),
        (Batch, lambda item: vars(item).pop("depths").pop()),
    ],
)
def test_containers_that_the_loop_empties_are_filled_again(guard, pack, unpack):
    for item in guard.watch([pack(torch.tensor(depth)) for depth in (1.0, 1.0, 0.0, 1.0, 1.0)]):
        learn(guard, 0, unpack(item))
    assert_named(*guard.incidents, 3)


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_batch_that_was_changed_in_place_is_reported_and_not_replayed(guard, make, caplog):
    seen = 0
    for depth in guard.watch([make([each]) for each in (2.0, 2.0, 1.0, 2.0, 2.0)]):
        depth -= 1  # a replay would make it -1, and so be clean
        seen += 1
        learn(guard, 0, float(depth[0]))
    assert [(each.step, each.reproduced) for each in guard.incidents] == [(3, None)]
    assert (seen, guard.steps, guard.skipped_steps) == (5, 5, 1)
    assert "changed in place" in caplog.text


@pytest.mark.exhaustive(on=["reference", "emulated", "cuda"])
def test_replays_become_rare(guard):
    for step in guard.watch(range(70), limit=2):
        learn(guard, step % 4, float(step % 2 == 0))
    assert [each.step // 2 for each in guard.incidents] == [1, 2, 8, 32]
    for _ in guard.watch(range(3), limit=0):
        learn(guard, 0, 0.0)
    assert len(guard.incidents) == 4


def test_a_routine_overflow_is_not_replayed():
    scaler = torch.amp.GradScaler(kind(), 2.0**127)
    guard = make_guard(scaler=scaler)
    for step in guard.watch(range(3)):
        guard.model.zero_grad()
        loss = guard.model(make_batch(step)[0]).square().sum() * 1000
        scaler.scale(loss).backward()
        assert guard.step(loss).cause == "overflow"
    assert not guard.incidents and guard.steps == 3


@pytest.mark.parametrize("is_transient", [False, True])
def test_a_spike_is_replayed_against_the_same_limit(is_transient):
    guard, glitches = make_guard(spikes=6.0), [1e-4] * (2 - is_transient)
    for step in guard.watch(range(25)):
        learn(guard, 0, glitches.pop() if step == 22 and glitches else 1.0)
    assert [(each.cause, each.reproduced) for each in guard.incidents] == [
        ("spike", not is_transient)
    ]
    assert len(guard.state_dict()["history"]["levels"]["loss of 0"]) == 25


def test_a_fault_of_backward_and_one_outside_the_graph_are_named(guard):
    for step in guard.watch(range(6)):
        guard.model.zero_grad()
        outputs = guard.model(make_batch(step)[0])
        loss = (outputs * (step != 1)).square().sum().sqrt()  # origin
        loss.backward()
        psnr = torch.tensor(float(step != 4)).log()  # origin
        guard.step({"loss": loss, "psnr": psnr})
    assert_named(guard.incidents[0], 2, "sqrt")
    assert_named(guard.incidents[1], 5, "log")


@pytest.mark.parametrize("passes", range(3, 8))
@pytest.mark.parametrize("leave", ["break", "raise"])
@pytest.mark.each_value_once
def test_leaving_the_loop_at_any_point_ends_the_trace_and_loses_no_step(guard, passes, leave):
    def train():
        for count, step in enumerate(guard.watch(range(9))):
            if count == passes:
                if leave == "raise":
                    raise KeyError("the loop's own")
                break
            learn(guard, step, float(step != 2))
            seen.add(step)

    seen, plain = set(), twin_of(guard)
    if leave == "raise":
        with pytest.raises(KeyError, match="loop's own"):
            train()
    else:
        train()
    assert not is_traced() and not guard.replaying
    for step in sorted(seen):
        learn(plain, step, float(step != 2))
    assert (guard.steps, guard.skipped_steps) == (len(seen), 1)
    assert_identical(list(guard.model.parameters()), list(plain.model.parameters()))


@pytest.mark.parametrize("hold", [lambda it: it, iter, lambda it: iter(it.__next__, None)])
def test_a_loop_that_is_left_with_its_iterator_held_loses_nothing_of_what_follows(guard, hold):
    def train(guard, items):
        average = torch.zeros(())
        for step in items:
            if guard.replaying or step == (4 if guard._options.defer else 3):
                break
            learn(guard, step, float(step != 2))
        guard.model[0].bias.data.fill_(1), average.add_(1), guard.model[1].eval()
        for step in range(10):
            learn(guard, step)
        return state(guard), average, guard.steps, guard.model[1].training

    assert_identical(train(guard, hold(guard.watch(range(9)))), train(twin_of(guard), range(9)))
    assert not is_traced()


def test_a_loop_that_counts_outside_still_gets_the_line(guard):
    for count, index in enumerate(guard.watch(range(8))):
        loss = (guard.model(make_batch(index)[0]) / float(index != 3)).mean()  # origin
        loss.backward()
        if count % 2:
            guard.step(loss)
            guard.model.zero_grad()
    assert_named(*guard.incidents, 2)
    assert guard.steps == 4


def test_a_compiled_model_is_replayed_eagerly_and_stays_compiled(guard):
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(guard.replaying and is_traced()) or graph(*args)

    class Scaled(nn.Module):
        def forward(self, inputs, depth):
            return guard.model(inputs) / depth  # origin

    torch.compiler.reset()
    compiled = torch.compile(Scaled(), backend=backend)
    for step in guard.watch(range(6)):
        guard.model.zero_grad()
        loss = compiled(make_batch(step)[0], torch.tensor(float(step != 2))).mean()
        loss.backward()
        guard.step(loss)
    assert_named(*guard.incidents, 3)
    assert len(calls) >= 6 and not any(calls)


def test_only_the_latest_batches_are_kept(guard, monkeypatch):
    monkeypatch.setattr(rounds, "MOST_ITEMS", 4)
    alive = weakref.WeakSet()

    def batches():
        for _ in range(30):
            alive.add(item := Batch(1.0))
            yield item

    for count, _ in enumerate(guard.watch(batches())):
        if count < 10:
            learn(guard, 0)
        assert len(alive) <= (3 if count < 10 else 6)
    del _
    assert not alive


def test_a_watched_guard_can_be_pickled_and_is_freed():
    guard = make_guard()
    for step in guard.watch(range(3)):
        learn(guard, step, float(step != 1))
    assert pickle.loads(pickle.dumps(guard)).incidents[0].origin.op == "div"
    reference = weakref.ref(guard)
    del guard
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"items": 5}, TypeError, "loop over, not int"),
        ({"items": [], "limit": -1}, ValueError, "0 or more"),
        ({"items": [], "limit": math.inf}, TypeError, "whole number"),
        ({"items": [], "dump": __file__}, NotADirectoryError, "is a file"),
    ],
)
def test_mistakes_are_refused_at_once(arguments, error, message):
    with pytest.raises(error, match=message):
        make_guard().watch(**arguments)
