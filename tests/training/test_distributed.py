"""Two real gloo processes on loopback: a fault on one rank makes both skip, or both raise."""

import itertools

import pytest
import torch

from tests.groups import on_two_ranks
from tests.training.ranks import JOINS, MODES, WAYS, WRAPPERS, run_scenarios
from tests.training.runs import assert_identical

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Runs every scenario of `ranks.py` in one pair of processes. A hang there is a timeout."""
    by_rank = on_two_ranks(run_scenarios, tmp_path_factory.mktemp("ranks"))
    return lambda *key, part="value": [each[key][part] for each in by_rank]


@pytest.fixture(params=itertools.product(WRAPPERS, ["host", "deferred"]), ids="-".join)
def setting(request):
    return request.param


@pytest.mark.parametrize("poison", ["input", "loss", "gradient", "buffer"])
def test_both_ranks_skip_and_end_as_the_clean_run_does(outcomes, setting, poison):
    healthy, faulty = outcomes("poisoned", *setting, poison)
    assert healthy["skipped"] == faulty["skipped"] == [True, False, False, True, False]
    assert_identical(healthy["weights"], faulty["weights"])
    # Only a bad input reaches the other rank, through the averaged gradients.
    assert faulty["found"] and "loss" not in healthy["found"]
    assert bool(healthy["found"]) == (poison == "input")
    cause = f"{'loss' if poison == 'input' else poison} is not finite on rank 1"
    for log in outcomes("poisoned", *setting, poison, part="log"):
        assert [cause in message for message in log] == [True, True]


@pytest.mark.parametrize(
    ("scenario", "error", "step", "can_be_late"),
    [
        ("stalled", "TrainingStalledError", 3, True),
        ("idle", "MissingGradientError", 2, True),
        ("spoilt_state", "OptimizerStateError", 3, False),
        ("spoilt_weight", "OptimizerStateError", 3, True),
    ],
)
def test_both_ranks_raise_in_the_same_call(outcomes, setting, scenario, error, step, can_be_late):
    healthy, faulty = outcomes(scenario, *setting)
    call = step + (can_be_late and setting[1] == "deferred")
    for outcome in (healthy, faulty):
        assert (outcome["type"], outcome["call"]) == (error, call)
        assert f"step {step}" in outcome["message"]
    assert "rank 1" in healthy["message"]
    assert ("loss " if scenario == "stalled" else "0.weight") in faulty["message"]


def test_the_scale_and_the_clipping_are_the_same_on_both_ranks(outcomes, setting):
    first, second = outcomes("scaled_and_clipped", *setting)
    assert first == second
    assert first["scales"] == [64, 32, 32, 32]
    assert first["norm"] > 0.2 and first["clipped"] == pytest.approx(0.1, rel=1e-4)


def test_a_step_makes_one_collective(outcomes, setting):
    assert outcomes("collectives", *setting) == [["c10d::allreduce_"]] * 2


@pytest.mark.parametrize("local_state", ["new buffer", "no state", "no gradient"])
def test_collectives_do_not_depend_on_what_one_rank_knows(outcomes, setting, local_state):
    first, second = outcomes("at_odds", *setting, local_state)
    assert first == second and first[0]


def test_a_spike_on_one_rank_is_skipped_by_both(outcomes, setting):
    first, second = outcomes("spiked", *setting)
    assert first == second and first[0] == [None] * 22 + ["spike", None]
    assert "spiked to -1 on rank 1" in outcomes("spiked", *setting, part="log")[0][0]


def test_a_bad_loss_on_one_rank_is_stepped_and_a_huge_gradient_skipped_by_both(outcomes, setting):
    assert outcomes("finite_faults", *setting) == [([None, None, "gradient"], 1, 2)] * 2
    healthy, faulty = (log[-1] for log in outcomes("finite_faults", *setting, part="log"))
    assert "optimizer on rank 1" in healthy and "0.weight.grad" in faulty


def test_rows_are_repaired_on_each_rank_but_not_in_shards(outcomes, setting):
    first, second = outcomes("with_rows", *setting)
    if setting[0] == "fsdp2":
        assert first == second and "DTensor" in first
    else:
        assert (first, second) == ((False, 1, [False, False]), (False, 1, [True, False]))


@pytest.mark.parametrize(
    ("fault", "reproduced"), [("repeatable", True), ("transient", False), ("changed", None)]
)
def test_both_ranks_replay_together(outcomes, setting, fault, reproduced):
    healthy, faulty = outcomes("replayed", *setting, fault)
    assert healthy["collectives"] == faulty["collectives"] != []
    again = [] if reproduced is None else [2] if setting[1] == "host" else [3, 2]
    assert healthy["items"] == faulty["items"] == [0, 1, 2, *again, 3, 4, 5]
    for rank, outcome in enumerate((healthy, faulty)):
        name = None if reproduced is None else f"incident-step-000003-rank-{rank}.pt"
        assert outcome["incident"] == (3, reproduced, name)
    assert faulty["op"] == ("div" if reproduced else None)
    assert ("on rank 1" in healthy["note"]) == (fault == "changed")


def test_optimizer_state_loads_by_name_under_the_wrapper(outcomes, setting):
    assert outcomes("resumed", *setting) == [6, 6]


@pytest.mark.parametrize("join", JOINS, ids=str)
def test_uneven_ranks_end_as_they_do_without_the_bad_steps(outcomes, join):
    assert outcomes("uneven", *join) == [True, True]


@pytest.mark.parametrize("bad_steps", [0, 2])
@pytest.mark.parametrize("mode", MODES)
def test_the_norm_of_one_stage_is_refused_before_any_step(outcomes, mode, bad_steps):
    first, second = outcomes("staged", mode, bad_steps)
    assert first == second and first[0] == bad_steps and "whole model" in first[1]


@pytest.mark.parametrize("spoilt", ["weight", "state"])
def test_both_ranks_go_back_when_one_is_spoilt(outcomes, setting, spoilt):
    assert outcomes("rewound", *setting, spoilt) == [1, 1]
    for log in outcomes("rewound", *setting, spoilt, part="log"):
        assert "those after step 6," in log[-1] and "on rank 1" in log[-1]


@pytest.mark.parametrize("way", WAYS)
def test_both_ranks_undo_a_step_of_lbfgs(outcomes, way):
    assert outcomes("with_lbfgs", way) == [1, 1]


@pytest.mark.parametrize("bad_steps", [1, 30])
@pytest.mark.parametrize("mode", MODES)
def test_a_rank_that_decides_alone_steps_in_spite_of_its_buffer(outcomes, mode, bad_steps):
    assert outcomes("alone_with_bad_buffer", mode, bad_steps) == [0, 0]


def test_ranks_outside_the_process_group_are_not_affected(outcomes):
    assert outcomes("own_groups") == [False, True]


def test_lightning_with_ddp_skips_on_both_ranks(outcomes):
    pytest.importorskip("lightning")
    first, second = outcomes("under_lightning")
    assert first["skipped"] == second["skipped"] == 1
    assert first["replays"] == second["replays"] == [True]
    assert_identical(first["logged"], second["logged"])
    assert first["logged"]["loss_epoch"].isfinite() and first["logged"]["once"] == 5
    assert_identical(first["weights"], second["weights"])


def test_ranks_that_have_taken_unequal_steps_do_not_rewind(outcomes):
    assert outcomes("rewound_after_join") == ["raised"] * 2
    assert ["rewind is off" in log[0] for log in outcomes("rewound_after_join", part="log")] == [
        True
    ] * 2
