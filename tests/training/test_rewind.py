"""`rewind`: where the guard would give up, it goes back to an earlier state."""

import gc
import math
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import numguard
from numguard import OptimizerStateError, TrainingStalledError
from tests.training.runs import assert_identical, guarded_step, kind, make_guard, snapshot

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=[False, True], ids=["host", "deferred"])
def make(request):
    return lambda **options: make_guard(fused=request.param, defer=request.param, **options)


def state_of(guard):
    return snapshot(guard.model, guard.optimizers[0])


def train(guard, count):
    """Returns the state after each step."""
    return [(guarded_step(guard, at), state_of(guard))[1] for at in range(count)]


def spoil(guard):
    guard.model[0].weight.data[1, 2] = math.nan
    guarded_step(guard, 0)
    guard.flush()


def place_of(state, earlier):
    weights = state["model"]["0.weight"]
    (place,) = (at for at, each in enumerate(earlier) if each["model"]["0.weight"].equal(weights))
    assert_identical(state, earlier[place])
    return place


@pytest.mark.parametrize("count", [5, 9, 10, 13, 14, 26])
def test_it_goes_back_at_least_that_far_and_trains_on(make, count, caplog):
    guard = make(rewind=4)
    states = train(guard, count)
    spoil(guard)
    place = place_of(state_of(guard), states)
    assert 4 <= count - 1 - place <= 13
    assert f"went back to those after step {place + 1}," in caplog.text
    assert "0.weight" in caplog.records[-1].getMessage()
    for at in range(place + 1, count):
        guarded_step(guard, at)
    assert_identical(state_of(guard), states[-1])
    assert guard.metrics()["rewinds"] == 1


def test_a_healthy_run_is_unchanged(make):
    assert_identical(train(make(rewind=2), 12), train(make(), 12))


def test_a_copy_from_which_no_step_succeeds_is_left_for_an_older_one(make):
    guard, places = make(rewind=4, max_consecutive_skips=2), []
    states = train(guard, 16)
    for _ in range(3):
        for _ in range(2):
            guarded_step(guard, 0, "input")
        guard.flush()
        places.append(place_of(state_of(guard), states))
    assert places == [9, 0, 0]
    with pytest.raises(TrainingStalledError, match="Going back has not helped, 3 times in a row"):
        [guarded_step(guard, 0, "input") for _ in range(3)]


def test_a_row_of_rewinds_ends_once_the_run_has_got_that_far(make):
    guard = make(rewind=3)
    for _ in range(5):
        train(guard, 3)
        spoil(guard)
    with pytest.raises(OptimizerStateError, match="has not helped"):
        [(train(guard, 1), spoil(guard)) for _ in range(3)]
    assert guard.metrics()["rewinds"] == 7


def test_gradients_of_the_weights_that_were_given_up_are_not_used():
    guard = make_guard(fused=True, defer=True, rewind=2, max_consecutive_skips=1)
    states = train(guard, 4)
    guarded_step(guard, 0, "input")
    assert guarded_step(guard, 1).skipped
    assert place_of(state_of(guard), states) == 0


def test_spoilt_optimizer_state_is_taken_back_too(make):
    guard = make(rewind=2, check_every=5)
    states = train(guard, 4)
    guard.optimizers[0].state[guard.model[0].bias]["exp_avg_sq"][0] = math.inf
    guarded_step(guard, 4)
    assert place_of(state_of(guard), states) == 0


def test_what_an_optimizer_keeps_outside_its_state_goes_back():
    class Noisy(torch.optim.SGD):
        def __init__(self, weights, lr, fused):
            super().__init__(weights, lr)
            self._count, self._history, self.late = 0, [], None
            self.generator = torch.Generator(kind()).manual_seed(0)

        def step(self):
            super().step()
            weight, self._count = self.param_groups[0]["params"][0], self._count + 1
            helper = self.state[weight].setdefault("helper", SimpleNamespace(sum=torch.zeros(())))
            self._history.append(torch.rand((), generator=self.generator))
            helper.sum += self._count * sum(self._history) + (self.late or 0)
            weight.data += 1e-3 * helper.sum
            self.late = helper.sum.clone() if self._count > 2 else self.late

    guard, calls = make_guard(Noisy, rewind=10), []
    states = train(guard, 5)
    guard.optimizers[0].register_step_post_hook(lambda *_: calls.append(1))
    spoil(guard)
    for at in range(1, 5):
        guarded_step(guard, at)
    assert_identical(guard.model.state_dict(), states[-1]["model"])
    assert len(calls) >= 4


def test_the_schedule_goes_on_and_frozen_weights_go_back(make):
    guard = make(rewind=2)
    teacher = guard.model.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)
    train(guard, 3)
    teacher.data += 1
    guard.optimizers[0].param_groups[0]["lr"] = 0.5
    spoil(guard)
    assert guard.optimizers[0].param_groups[0]["lr"] == 0.5 and not teacher.any()


def test_with_no_good_step_yet_it_raises(make):
    with pytest.raises(OptimizerStateError, match="no earlier state"):
        spoil(make(rewind=2))


def test_it_never_goes_back_past_a_pruning_and_frees_what_was_pruned():
    splats = {"means": nn.Parameter(torch.rand(2**19, 3))}
    optimizer = torch.optim.Adam(splats.values())
    guard = numguard.StepGuard(splats, optimizer, rewind=50)

    def step():
        optimizer.zero_grad()
        splats["means"].square().sum().backward()
        guard.step()

    step()
    old, splats["means"] = weakref.ref(splats["means"]), nn.Parameter(torch.rand(5, 3))
    optimizer.state.clear()
    optimizer.param_groups[0]["params"] = [splats["means"]]
    step()
    kept = splats["means"].detach().clone()
    splats["means"].data[0] = math.nan
    step()
    gc.collect()
    assert splats["means"].equal(kept) and old() is None


def test_it_holds_two_copies_and_all_on_the_host():
    def sizes():
        gc.collect()
        found = (x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter))
        return [each.device.type for each in found if each.shape == (37, 41)]

    model = nn.Linear(41, 37)
    guard = numguard.StepGuard(model, torch.optim.Adam(model.parameters()), rewind=1)
    for _ in range(20):
        model(torch.ones(41)).sum().backward()
        guard.step()
        model.zero_grad()
    assert sorted(sizes()) == sorted([kind()] * 3 + ["cpu"] * 6)


def test_a_pickled_guard_keeps_the_option(make):
    guard = pickle.loads(pickle.dumps(make(rewind=2)))
    train(guard, 3)
    spoil(guard)
    assert guard.metrics()["rewinds"] == 1


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (True, TypeError), (2.5, TypeError)])
def test_a_distance_is_a_count_of_steps(value, error):
    with pytest.raises(error, match="rewind"):
        make_guard(rewind=value)


@pytest.mark.parametrize("rewind", [None, 10])
def test_activations_that_creep_up_to_float16s_limit(rewind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    guard = numguard.protect(model, optimizer, rewind=rewind, max_consecutive_skips=5)

    def train():
        for _ in guard.watch(range(45)):
            optimizer.zero_grad()
            with torch.autocast(kind(), torch.float16):
                model(torch.ones(2)).float().square().sum().log().backward()
            optimizer.step()
            if not (guard.replaying or guard.last_result.skipped):
                [each.weight.data.mul_(1.2) for each in model]

    if rewind is None:
        with pytest.raises(TrainingStalledError, match=r"layer '1'.*skipping cannot help.*rewind="):
            train()
    else:
        train()
        assert guard.metrics()["rewinds"] == 1 and guard.skipped_steps == 5
