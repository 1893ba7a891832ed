"""What each of two gloo processes does for `test_distributed.py`."""

import datetime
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
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import numguard
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    local,
    make_model,
    plain_step,
)

WRAPPERS = ("ddp", "fsdp2")
MODES = ("host", "deferred")
POISONS = ("input", "loss", "gradient", "buffer")


def wrapped(wrapper, mode):
    model = make_model()
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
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


def first_error(step):
    """Steps until something raises, as a training loop would."""
    for index in range(6):
        try:
            step(index)
        except numguard.NumguardError as error:
            return {"call": index + 1, "type": type(error).__name__, "message": str(error)}
    return None


def poisoned(wrapper, mode, poison):
    guard, (model, optimizer) = make_guard(wrapper, mode), wrapped(wrapper, mode)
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
    guard = make_guard(wrapper, mode, max_consecutive_skips=2)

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
    return [event.name for event in profile.events() if event.name.startswith("c10d::")]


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
    guard = numguard.StepGuard(model, torch.optim.SGD(model.parameters()), process_group=group)
    return guarded_step(guard, 0, on_rank_1("loss")).skipped


def under_lightning():
    from numguard.lightning import GuardCallback
    from tests.training.lightning_runs import Regression, fit

    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # tells Lightning that the ranks are running
    module, callback = Regression(), GuardCallback()
    poisons = ["none", on_rank_1("loss") or "none", "none"]
    fit(module, poisons, callback, devices=2, strategy="ddp", use_distributed_sampler=False)
    return {"skipped": callback.guard.skipped_steps, "weights": dict(module.state_dict())}


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=(folder / "rendezvous").as_uri(),
        rank=rank,
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("numguard").addHandler(handler)
    scenarios = [(own_groups,)]
    for setting in ((wrapper, mode) for wrapper in WRAPPERS for mode in MODES):
        scenarios += [(poisoned, *setting, poison) for poison in POISONS]
        others = stalled, idle, spoilt_state, scaled_and_clipped, collectives, resumed
        scenarios += [(scenario, *setting) for scenario in others]
    if importlib.util.find_spec("lightning"):
        scenarios.append((under_lightning,))
    outcomes = {}
    for scenario, *arguments in scenarios:
        handler.buffer.clear()
        value = scenario(*arguments)
        log = [record.getMessage() for record in handler.buffer]
        outcomes[(scenario.__name__, *arguments)] = {"value": value, "log": log}
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
