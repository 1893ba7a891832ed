"""Over random training programs, a guard is never worse than none."""

import ast
import dataclasses
import math
import random
import re

import pytest
import torch

from numguard import NumguardError
from tests.training.programs import Program, Run, Script, make_batches, unasked, with_nan
from tests.training.runs import assert_identical

pytestmark = [
    pytest.mark.usefixtures("on_device"),
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sample(3)
def test_a_healthy_run_is_the_plain_one_bit_for_bit(seed):
    program = Program.draw(seed)
    batches = make_batches(program)
    plain = Run(program, "plain").train(batches).state()
    for way, watches in (("guarded", False), ("guarded", True), ("protected", seed % 2)):
        run = Run(program, way, watches, rewind=[None, 2][seed // 2 % 2]).train(batches)
        assert run.guard.skipped_steps == 0
        assert_identical(run.state(), plain)
    with unasked(rewind=[None, 2][seed % 2]) as every:
        assert_identical(Run(program, "plain").train(batches).state(), plain)
    assert every.tally.steps >= program.steps and every.tally.skipped_steps == 0


def scripts(count, without_style=None):
    drawn = {seed: Script.draw(seed) for seed in range(count)}
    return [
        (seed, way)
        for seed, script in drawn.items()
        for way in ("protected", "unasked")
        if script.style != without_style
        # Unasked, only the optimizer inside a wrapper that never calls `__init__` is guarded.
        if (way, script.wrapper) != ("unasked", "lookahead")
    ]


@pytest.mark.parametrize(("seed", "way"), scripts(100))
@pytest.mark.not_on("cuda")  # its ranks and its accelerator are the CPU's
@pytest.mark.sample(12)
def test_other_peoples_loops_end_as_they_do_without_their_bad_steps(seed, way):
    script, rewind = Script.draw(seed), random.Random(seed).choice([None, 2])
    for bad in ((), [random.Random(-seed).randrange(script.steps)]):
        state, skips = script.run(way, bad, rewind=rewind)
        assert_identical(state, script.run("plain", bad)[0])
        assert all(each.isfinite().all() for each in state.values()) and bool(skips) == bool(bad)


@pytest.mark.parametrize(("seed", "way"), scripts(50, without_style="in backward"))
@pytest.mark.not_on("cuda")
@pytest.mark.sample(6)
def test_other_peoples_loops_retrace_their_steps_after_going_back(seed, way):
    script = dataclasses.replace(Script.draw(seed), phase="none", scheduler="never", is_split=False)
    assert_identical(script.run(way, spoilt=4, rewind=20)[0], script.run("plain")[0])


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sample(3)
def test_watching_a_poisoned_run_changes_nothing(seed):
    way = "protected" if seed % 3 == 0 else "guarded"
    program = Program.draw(100 + seed)
    batches = make_batches(program)
    batches = with_nan(batches, *random.Random(seed).sample(range(len(batches)), 2))
    guarded = Run(program, way).train(batches)
    expected = guarded.state(), guarded.guard.state_dict()
    watched = Run(program, way, watches=True).train(batches)
    assert_identical((watched.state(), watched.guard.state_dict()), expected)
    assert watched.is_finite() and watched.guard.incidents
    for each in watched.guard.incidents if not program.prefetches else ():
        assert each.reproduced and each.origin.phase == "input"
    assert not any("hardware" in each.note for each in watched.guard.incidents)


@pytest.mark.parametrize("penalty", [False, True])
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sample(4)
def test_a_transient_fault_costs_its_step_and_no_more(seed, penalty):
    def train(watches):
        faults = set(random.Random(seed).sample(range(len(batches)), 1))

        def spoil(index, loss):
            return loss * (math.nan if index in faults and not faults.remove(index) else 1)

        return Run(program, "guarded", watches).train(batches, spoil)

    program = Program.draw(200 + seed, penalty=penalty)
    batches = make_batches(program)
    guarded = train(watches=False)
    expected = guarded.state(), guarded.guard.state_dict()
    watched = train(watches=True)
    assert_identical((watched.state(), watched.guard.state_dict()), expected)
    (incident,) = watched.guard.incidents
    assert incident.reproduced is False and ("hardware" in incident.note) != program.prefetches


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sample(4)
def test_a_replay_that_is_left_at_any_point_changes_nothing(seed):
    chance, way = random.Random(seed), "protected" if seed % 3 == 0 else "guarded"
    program = Program.draw(400 + seed, steps=6)
    batches = with_nan(make_batches(program), chance.randrange(3 * program.micro_batches))
    where = chance.choice(
        ["at the top", "after backward", "after unscaling", "after the step", "at the end"]
    )

    def train(run, is_time):
        def leave(place):
            if is_time(place):
                run.leave = lambda place: None
                raise KeyboardInterrupt

        run.leave = leave
        with pytest.raises(KeyboardInterrupt):
            run.train(batches)
        trained, run.watches = run.items_trained, False
        assert torch._C._len_torch_dispatch_stack() == 0 and not run.guard.replaying
        return trained, (run.train(batches).state(), run.guard.state_dict())

    watched = Run(program, way, watches=True)
    trained, state = train(watched, lambda place: place == where and watched.guard.replaying)
    guarded = Run(program, way)
    _, expected = train(guarded, lambda x: x == "at the top" and guarded.items_trained == trained)
    assert_identical(state, expected)


def steps_taken(run):
    """Plain torch skips each optimizer by itself, and a guard all together."""
    return min(
        int(optimizer.state.get(each, {}).get("step", 0))
        for optimizer in run.optimizers
        for each in optimizer.param_groups[0]["params"]
        if each.requires_grad
    )


def degenerate_point(run):
    run.model.points.data[7] = 0
    return lambda index, loss: loss + run.model.points.abs().sqrt().sum()


def infinite_constant(run):
    return lambda index, loss: loss + math.inf


def unused_infinity(run):
    def spoil(index, loss):
        run.model.average.fill_(math.inf if index else 0)
        return loss

    return spoil


def high_scale(run):
    run.scaler.load_state_dict({**run.scaler.state_dict(), "scale": 2.0**24})
    return lambda index, loss: loss


def resting_optimizer(run):
    run.model.head.requires_grad_(False)
    return lambda index, loss: loss


@pytest.mark.parametrize(
    "trouble", [degenerate_point, infinite_constant, unused_infinity, high_scale, resting_optimizer]
)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.sample(4)
def test_what_plain_torch_finishes_is_not_stalled_without_naming_an_option(seed, trouble):
    fixed = {"steps": 40, "micro_batches": 1, "writes_buffers": False, "optimizers": "together"}
    fixed["algorithm"] = 1 + seed % 2  # these count their steps
    scales = {high_scale: {"scale": 4.0}, resting_optimizer: {"scale": None}}
    program = Program.draw(300 + seed, **fixed, **scales.get(trouble, {}))
    batches = make_batches(program)
    plain = Run(program, "plain")
    plain.train(batches, trouble(plain))
    options = {}
    for _ in range(2):  # the second time, with what the error said to pass
        guarded = Run(program, "guarded", **options)
        try:
            guarded.train(batches, trouble(guarded))
        except NumguardError as error:
            name, value = re.search(r"pass (\w+)=(\[.*?\]|\w+)", str(error)).groups()
            options = {name: ast.literal_eval(value)}
        else:
            break
    assert guarded.guard.steps == 40 and guarded.is_finite()
    if (
        plain.is_finite()
    ):  # after a guard's two further skips, other batches meet the scale's growth
        assert steps_taken(guarded) >= 0.85 * steps_taken(plain)
