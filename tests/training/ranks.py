"""What each of two gloo processes does for `test_distributed.py`."""

import importlib.util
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
)

# Before torch 2.7, FSDP2 does not run on the CPU.
WRAPPERS = ("ddp", "fsdp2") if torch.__version__ >= "2.7" else ("ddp",)
MODES = ("host", "deferred")
POISONS = ("input", "loss", "gradient", "buffer")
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
    scenarios = [(own_groups,)]
    for setting in ((wrapper, mode) for wrapper in WRAPPERS for mode in MODES):
        scenarios += [(poisoned, *setting, poison) for poison in POISONS]
        scenarios += [(with_rows, *setting), (finite_faults, *setting)]
        scenarios += [(at_odds, *setting, each) for each in LOCAL_STATES]
        scenarios += [(replayed, *setting, each) for each in ("repeatable", "transient", "changed")]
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
