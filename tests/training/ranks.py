"""What each of two gloo processes does for `test_distributed.py`."""

import importlib.util
import itertools
import logging
import logging.handlers
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import numguard
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    local,
    make_batch,
    make_model,
    plain_step,
    snapshot,
)

# Before torch 2.7, FSDP2 does not run on the CPU.
WRAPPERS = ("ddp", "fsdp2") if torch.__version__ >= "2.7" else ("ddp",)
MODES = ("host", "deferred")
POISONS = ("input", "loss", "gradient", "buffer")
WAYS = ("StepGuard", "protect")
JOINS = [
    (*each, ("wrapper", "module")[at % 2])
    for at, each in enumerate(itertools.product(MODES, WAYS, ("healthy", "poisoned", "scaled")))
]
LOCAL_STATES = ("new buffer", "no state", "no gradient")


def wrapped(wrapper, mode):
    model = make_model()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01, fused=mode == "deferred")


def make_guard(wrapper, mode, **options):
    return numguard.StepGuard(*wrapped(wrapper, mode), defer=mode == "deferred", **options)


def batch(step):
    return 2 * step + dist.get_rank()


def on_rank_1(value):
    return value if dist.get_rank() == 1 else None


def whole(tensor):
    return tensor.detach() if local(tensor) is tensor else tensor.detach().full_tensor()


def collectives_in(profile):
    """As issued, since the profiler can lose what gloo's own threads record. A trace issues each
    one again, inside the first."""

    def is_inside_one(event):
        return event and (event.name.startswith("c10d::") or is_inside_one(event.cpu_parent))

    issued = (each for each in profile.events() if each.name.startswith("c10d::"))
    return [each.name for each in issued if not is_inside_one(each.cpu_parent)]


def first_error(step):
    """Steps until something raises, as a training loop would."""
    for index in range(6):
        try:
            step(index)
        except numguard.NumguardError as error:
            return {"call": index + 1, "type": type(error).__name__, "message": str(error)}
    return None


def poisoned(wrapper, mode, poison):
    guard, (model, optimizer) = make_guard(wrapper, mode, check_loss=True), wrapped(wrapper, mode)
    results = []
    for step in range(5):
        bad = step in (0, 3)
        results.append(guarded_step(guard, batch(step), on_rank_1(poison) if bad else None))
        if not bad:
            plain_step(model, optimizer, batch(step))
    assert_identical(guard.model.state_dict(), model.state_dict())
    assert_identical(guard.optimizers[0].state_dict(), optimizer.state_dict())
    return {
        "skipped": [result.skipped for result in results],
        "found": [bad.name for bad in results[3].report.bad],
        "weights": [whole(parameter) for parameter in guard.model.parameters()],
    }


def stalled(wrapper, mode):
    guard = make_guard(wrapper, mode, max_consecutive_skips=2, check_loss=True)

    def step(index):
        guarded_step(guard, batch(index), on_rank_1("loss") if index else None)
        if dist.get_rank() == 0:  # as a progress bar would, on one rank only
            guard.state_dict()

    return first_error(step)


def idle(wrapper, mode):
    guard = make_guard(wrapper, mode)

    def step(index):
        guard.model.zero_grad()
        loss = backward(guard.model, batch(index))
        if on_rank_1(index == 1):
            guard.model.zero_grad()
        guard.step(loss)

    return first_error(step)


def spoilt_state(wrapper, mode):
    guard = make_guard(wrapper, mode, check_every=3)

    def step(index):
        if on_rank_1(index == 1):
            local(next(iter(guard.optimizers[0].state.values()))["exp_avg_sq"])[0] = math.inf
        guarded_step(guard, batch(index))

    return first_error(step)


def scaled_and_clipped(wrapper, mode):
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    guard = make_guard(wrapper, mode, scaler=scaler, max_grad_norm=0.1)
    scales = []
    for step, poison in enumerate([None, "gradient", "loss", None]):
        result = guarded_step(guard, batch(step), on_rank_1(poison), scaler)
        scales.append(scaler.get_scale())
    clipped = torch.cat([whole(each.grad).flatten() for each in guard.model.parameters()]).norm()
    return {"scales": scales, "norm": result.grad_norm.item(), "clipped": clipped.item()}


def collectives(wrapper, mode):
    guard = make_guard(wrapper, mode)
    guarded_step(guard, batch(0))
    loss = backward(guard.model, batch(1))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        guard.step(loss)
    return collectives_in(profile)


def at_odds(wrapper, mode, local_state):
    """The calls that may hold collectives, in a bad step of which rank 1 knows more."""
    guard = make_guard(wrapper, mode, max_grad_norm=1.0, allow_idle=True, check_loss=True)
    optimizer, layers = guard.optimizers[0], getattr(guard.model, "module", guard.model)
    guarded_step(guard, batch(0))
    optimizer.register_step_post_hook(lambda *_: dist.all_reduce(torch.zeros(1)))
    loss = backward(guard.model, batch(1), on_rank_1("loss"))
    if on_rank_1(local_state == "new buffer"):
        layers.register_buffer("cache", torch.ones(3), persistent=False)
    if on_rank_1(local_state == "no state"):
        del optimizer.state[layers[0].bias]
    if on_rank_1(local_state == "no gradient"):
        optimizer.zero_grad()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        skipped = guard.step(loss).skipped
    return skipped, collectives_in(profile)


def spiked(wrapper, mode):
    """Losses are negative here, which sharing them must not lose."""
    guard, causes = make_guard(wrapper, mode, spikes=6.0), []
    for step in range(24):
        guard.model.zero_grad()
        backward(guard.model, batch(step))
        causes.append(guard.step(-1.0 if on_rank_1(step == 22) else -5.0))
    return [result.cause for result in causes], guard.state_dict()


def finite_faults(wrapper, mode):
    guard = make_guard(wrapper, mode)
    causes = [guarded_step(guard, batch(step), on_rank_1("loss")).cause for step in range(2)]
    if on_rank_1(True):
        local(guard.optimizers[0].param_groups[0]["params"][0].grad)[0, 0] = 1e30
    return [*causes, guard.step().cause], guard.skipped_steps, guard.metrics()["bad_losses"]


def with_rows(wrapper, mode):
    try:
        guard = make_guard(wrapper, mode, rows="3.weight")
    except ValueError as error:
        return str(error)
    results = [guarded_step(guard, batch(0), on_rank_1(each)) for each in (None, "gradient")]
    guard.flush()
    marked = guard.bad_rows("3.weight").tolist()
    return results[1].skipped, guard.metrics()["zeroed_rows"], marked


def replayed(wrapper, mode, fault):
    """Rank 1 divides by zero in step 3. Returns the incidents, the items and the collectives."""

    def train(guard, items, depths):
        seen = []
        for step, depth in items:
            seen.append(step)
            if on_rank_1(fault == "changed"):
                depth *= 1
            guard.model.zero_grad()
            outputs = guard.model(make_batch(batch(step))[0])
            loss = (outputs / depths(step, depth)).square().mean()  # origin
            loss.backward()
            guard.step(loss)
        return seen

    def items():
        return [(at, torch.tensor(float(not on_rank_1(at == 2)))) for at in range(6)]

    glitches, is_transient = [0.0], fault == "transient"
    guard, twin = (make_guard(wrapper, mode, max_grad_norm=1.0) for _ in range(2))

    def depths(step, depth):
        return depth if not is_transient or (step == 2 and glitches and not glitches.pop()) else 1.0

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        seen = train(
            guard, guard.watch(items(), dump=Path(sys.argv[2], wrapper, mode, fault)), depths
        )
    train(twin, items(), lambda step, depth: depth)
    assert_identical(guard.model.state_dict(), twin.model.state_dict())
    (incident,) = guard.incidents
    if incident.path is not None:
        numguard.load_incident(incident.path).restore(twin.model)
    return {
        "items": seen,
        "collectives": collectives_in(profile),
        "incident": (incident.step, incident.reproduced, incident.path and incident.path.name),
        "op": incident.origin and incident.origin.op,
        "note": incident.note,
    }


def resumed(wrapper, mode):
    """From the state of a single process, and from this wrapper's own, in another order."""
    single = make_model()
    optimizer = torch.optim.AdamW(single.parameters())
    plain_step(single, optimizer, 0)
    state = numguard.optimizer_state_dict(single, optimizer)
    model, _ = wrapped(wrapper, mode)
    for order in (-1, 1):
        loaded = torch.optim.AdamW(list(model.parameters())[::order], fused=mode == "deferred")
        report = numguard.load_optimizer_state(model, loaded, state)
        for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
            assert_identical(
                whole(loaded.state[ours]["exp_avg"]), optimizer.state[theirs]["exp_avg"]
            )
        state = numguard.optimizer_state_dict(model, loaded)
    plain_step(model, loaded, batch(1))
    numguard.check_optimizer_state(model, loaded)
    return len(report.moved)


def uneven(mode, way, run, holds):
    """Even steps, three joins, and even steps again. In the first join rank 0 has no input at all,
    and in the second rank 1 meets a bad step alone. Unguarded, a bad step is run but not taken."""
    is_scaled, is_poisoned = run == "scaled", run != "healthy"

    def train(way):
        model, optimizer = wrapped("ddp", mode)
        scaler = torch.amp.GradScaler("cpu", 64.0, enabled=is_scaled)
        given = model if holds == "wrapper" else model.module
        options = {"scaler": scaler} if way == "StepGuard" else {}
        guard = way and getattr(numguard, way)(given, optimizer, defer=mode != "host", **options)

        def steps(first, count):
            indices = range(first, first + count)
            for index in guard.watch(indices) if way == "StepGuard" else indices:
                is_bad = is_poisoned and index % 10 == 2
                model.zero_grad()
                loss = model(make_batch(batch(index))[0]).square().mean()
                scaler.scale(loss * (on_rank_1(is_bad and math.nan) or 1.0)).backward()
                if way == "StepGuard":
                    guard.step(loss)
                elif way or is_scaled or not is_bad:
                    scaler.step(optimizer), scaler.update()

        steps(0, 3 * (not is_scaled))  # together, a bad loss is not the scale's fault
        for first, counts in ((10, (0, 2)), (20, (2, 4)), (30, (4, 3))):
            with model.join():
                steps(first, counts[dist.get_rank()])
        steps(40, 4)
        if guard:
            guard.remove() if way == "protect" else guard.flush()
        return list(model.parameters()), optimizer.state_dict(), scaler.state_dict()

    assert_identical(train(way), train(None))
    return True


def staged(mode, bad_steps):
    """Each rank holds another part of the model, as under a pipeline."""
    model = make_model(seed=dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), fused=mode == "deferred")
    guard = numguard.StepGuard(model, optimizer, max_grad_norm=0.1, defer=mode == "deferred")
    try:
        for index in range(4):
            guarded_step(guard, index, on_rank_1("gradient") if index < bad_steps else None)
    except ValueError as error:
        assert_identical(list(model.parameters()), list(make_model(dist.get_rank()).parameters()))
        return index, str(error)


def spoil_weight(guard):
    if on_rank_1(True):
        local(next(guard.model.parameters())).data[0, 0] = math.nan


def spoilt_weight(wrapper, mode):
    guard = make_guard(wrapper, mode)

    def step(index):
        if index == 2:
            spoil_weight(guard)
        guarded_step(guard, batch(index))

    return first_error(step)


def rewound(wrapper, mode, spoilt):
    """Rank 1 alone is spoilt, after step 8. Both go back to step 6, and then retrain."""
    guard = make_guard(wrapper, mode, rewind=2, check_every=9)
    optimizer = guard.optimizers[0]
    for index in range(8):
        guarded_step(guard, batch(index))
    expected = snapshot(guard.model, optimizer)
    if spoilt == "weight":
        spoil_weight(guard)
    elif on_rank_1(True):
        local(next(iter(optimizer.state.values()))["exp_avg_sq"])[0] = math.inf
    guarded_step(guard, batch(8))
    guard.flush()
    for index in range(int(next(iter(optimizer.state.values()))["step"]), 8):
        guarded_step(guard, batch(index))
    assert_identical(snapshot(guard.model, optimizer), expected)
    return guard.metrics()["rewinds"]


def rewound_after_join():
    guard = make_guard("ddp", "host", rewind=1)
    with guard.model.join():
        for index in range(2 + 3 * dist.get_rank()):
            guarded_step(guard, batch(index))
    guard.model.module[0].weight.data[0, 0] = math.nan
    try:
        guarded_step(guard, batch(5))
    except numguard.OptimizerStateError:
        return "raised"
    return "went back"


def with_lbfgs(way):
    def train(way, steps):
        model = DistributedDataParallel(make_model())
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        guard = way and getattr(numguard, way)(model, optimizer)
        for index in steps:

            def closure(index=index):
                optimizer.zero_grad()
                loss = backward(model, batch(index), on_rank_1("input" if index == 2 else None))
                dist.all_reduce(loss := loss.detach() / 2)  # or the searches would part ways
                return loss

            guard.step(closure=closure) if way == "StepGuard" else optimizer.step(closure)
        return snapshot(model, optimizer), guard

    state, guard = train(way, range(4))
    assert_identical(state, train(None, [0, 1, 3])[0])
    return guard.skipped_steps


def alone_with_bad_buffer(mode, bad_steps):
    """No rank may skip for what the other cannot know, since their weights would drift apart."""
    (model, optimizer), guard = wrapped("ddp", mode), make_guard("ddp", mode)
    with guard.model.join():
        for index in range(30):
            is_bad = 1 <= index <= bad_steps
            guarded_step(guard, batch(index), on_rank_1("buffer") if is_bad else None)
            is_finite = bool(guard.model.module[1].running_var.isfinite().all())
            assert is_finite or (is_bad and index > 1)
    for index in range(30):
        plain_step(model, optimizer, batch(index))
    assert_identical(list(guard.model.parameters()), list(model.parameters()))
    return guard.skipped_steps


def own_groups():
    """Two independent runs, each in a process group of its own."""
    group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model = make_model()
    guard = numguard.StepGuard(
        model, torch.optim.SGD(model.parameters()), process_group=group, check_loss=True
    )
    return guarded_step(guard, 0, on_rank_1("loss")).skipped


def under_lightning():
    from numguard.lightning import GuardCallback
    from tests.training.lightning_runs import Regression, fit

    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # tells Lightning that the ranks are running

    class Logging(Regression):
        def training_step(self, batch):
            loss, options = self.loss(batch), {"on_epoch": True, "sync_dist": True, "batch_size": 2}
            self.log("loss", loss, **options)
            if batch[0] == dist.get_rank():  # on rank 1, only in the step that is skipped
                self.log("once", 5.0 + batch[0], on_step=False, **options)
            return loss

    module, callback = Logging(), GuardCallback(check_loss=True)
    poisons = ["none", on_rank_1("loss") or "none", "none"]
    trainer = fit(
        module, poisons, callback, devices=2, strategy="ddp", use_distributed_sampler=False
    )
    replays = [each.reproduced for each in callback.guard.incidents]
    return {
        "skipped": callback.guard.skipped_steps,
        "replays": replays,
        "logged": dict(trainer.callback_metrics),
        "weights": dict(module.state_dict()),
    }


def run_scenarios():
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("numguard").addHandler(handler)
    scenarios = [(own_groups,), (rewound_after_join,), *((uneven, *each) for each in JOINS)]
    scenarios += [(with_lbfgs, way) for way in WAYS]
    scenarios += [(staged, mode, count) for mode in MODES for count in (0, 2)]
    scenarios += [(alone_with_bad_buffer, mode, count) for mode in MODES for count in (1, 30)]
    for setting in ((wrapper, mode) for wrapper in WRAPPERS for mode in MODES):
        scenarios += [(poisoned, *setting, poison) for poison in POISONS]
        scenarios += [(with_rows, *setting), (finite_faults, *setting)]
        scenarios += [(at_odds, *setting, each) for each in LOCAL_STATES]
        scenarios += [(replayed, *setting, each) for each in ("repeatable", "transient", "changed")]
        scenarios += [(rewound, *setting, each) for each in ("weight", "state")]
        scenarios += [(spoilt_weight, *setting)]
        others = stalled, idle, spoilt_state, scaled_and_clipped, collectives, resumed, spiked
        scenarios += [(scenario, *setting) for scenario in others]
    if importlib.util.find_spec("lightning"):
        scenarios.append((under_lightning,))
    outcomes = {}
    for scenario, *arguments in scenarios:
        handler.buffer.clear()
        value = scenario(*arguments)
        log = [record.getMessage() for record in handler.buffer]
        outcomes[(scenario.__name__, *arguments)] = {"value": value, "log": log}
    return outcomes
