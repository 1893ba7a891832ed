"""Which buffers `StepGuard` checks, and what it puts back."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from numguard import StepGuard
from numguard._torch import for_training
from tests.training.runs import assert_identical, backward, guarded_step, make_guard, make_model

pytestmark = pytest.mark.usefixtures("on_device")

CAUSAL = torch.full((3, 3), -math.inf).triu(1)


@pytest.fixture(params=[False, True], ids=["host", "deferred"])
def guard_with(request):
    """Makes a guard, past its first step, whose model has one more buffer, `extra`."""

    def make(buffer, **options):
        model = make_model()
        model.register_buffer("extra", buffer)
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        guard = StepGuard(model, optimizer, defer=request.param, check_loss=True, **options)
        assert not guarded_step(guard, 0).skipped
        return guard

    return make


def test_a_buffer_that_is_infinite_from_the_start_is_restored_but_not_checked(guard_with):
    guard = guard_with(torch.tensor([math.inf, 1.0]))
    guard.model.extra.fill_(math.nan)
    assert [bad.name for bad in guarded_step(guard, 1, "loss").report.bad] == ["loss"]
    assert guard.model.extra.tolist() == [math.inf, 1.0]


def test_nan_from_the_start_is_accepted_with_one_warning(guard_with, caplog):
    guarded_step(guard_with(torch.tensor([math.nan])), 1)
    (record,) = caplog.records
    assert "NaN from the start, so they will not be checked: extra" in record.getMessage()


@pytest.mark.parametrize("start", [None, torch.zeros(3, 3), torch.zeros(1)], ids=str)
def test_a_mask_that_is_assigned_later_is_no_fault(guard_with, start):
    guard = guard_with(start)
    guard.model.extra = CAUSAL.clone()
    assert not any(guarded_step(guard, index).skipped for index in range(3))
    assert torch.equal(guard.model.extra.cpu(), CAUSAL)


def test_a_mask_written_in_place_is_no_fault_until_it_stops_being_a_mask(guard_with):
    guard = guard_with(torch.ones(3, 3))
    guard.model.extra.copy_(CAUSAL)
    assert not any(guarded_step(guard, index).skipped for index in range(2))
    guard.model.extra[0, 0] = math.nan
    assert guarded_step(guard, 2).skipped
    assert torch.equal(guard.model.extra.cpu(), CAUSAL)


@pytest.mark.parametrize("values", [[-math.inf] * 3, [0, 1, -math.inf], [0, 0, math.inf]])
def test_what_only_resembles_a_mask_is_a_fault(guard_with, values):
    guard = guard_with(torch.zeros(3))
    guard.model.extra.copy_(torch.tensor(values))
    assert [bad.name for bad in guarded_step(guard, 1).report.bad] == ["extra"]
    assert guard.model.extra.tolist() == [0, 0, 0]


@pytest.mark.parametrize("pattern", ["extra", ["ex*"], ("module.extra",)])
def test_an_ignored_buffer_is_left_alone(guard_with, pattern):
    guard = guard_with(torch.zeros(2), ignore=pattern)
    guard.model.extra.fill_(math.nan)
    assert not guarded_step(guard, 1).skipped
    assert guarded_step(guard, 2, "loss").skipped
    assert guard.model.extra.isnan().all()


def test_an_assigned_buffer_goes_back_without_a_write_to_the_callers_tensor(guard_with):
    guard = guard_with(torch.zeros(2))
    guard.model.extra = torch.ones(2)
    guarded_step(guard, 1)
    guard.model.extra = batch = torch.tensor([5.0, math.nan])
    assert guarded_step(guard, 2).skipped
    assert guard.model.extra.tolist() == [1, 1] and batch[0] == 5
    guard.model.extra += 1
    guarded_step(guard, 3)
    loss = backward(guard.model, 4, "loss")
    guard.model.extra += 1
    guard.step(loss)
    assert guard.model.extra.tolist() == [2, 2]


@pytest.mark.parametrize("start", [None, torch.zeros(2)], ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf, 1.0])
def test_a_buffer_that_a_bad_step_made_or_resized_goes_back_only_if_spoilt(
    guard_with, start, value
):
    guard = guard_with(start)
    guard.model.extra = torch.full((4,), value)
    assert guarded_step(guard, 1, "loss").skipped
    assert not guarded_step(guard, 2).skipped
    assert_identical(guard.model.extra, torch.ones(4) if value == 1 else start)


def test_a_buffer_resized_in_place_is_followed(guard_with):
    guard = guard_with(torch.zeros(2))
    guard.model.extra.resize_(5).fill_(3)
    guarded_step(guard, 1)
    guard.model.extra.fill_(math.nan)
    assert guarded_step(guard, 2).skipped
    assert guard.model.extra.tolist() == [3] * 5


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.ones(2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1).expand(4),
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.tensor([True, False]),
        lambda: torch.ones(2, dtype=torch.complex64),
        lambda: torch.ones(0),
        made_in_inference_mode,
    ],
)
def test_unusual_buffers_survive_good_and_bad_steps(guard_with, make):
    guard = guard_with(make())
    assert [guarded_step(guard, 1, poison).skipped for poison in ("input", None)] == [True, False]
    assert_identical(guard.model.extra, make())


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[1]])
@pytest.mark.parametrize("assign", [False, True])
def test_buffers_go_back_to_the_last_load_state_dict(guard_with, part, assign):
    guard = guard_with(None)
    state = copy.deepcopy(part(guard.model).state_dict())
    next(value for key, value in state.items() if "running_mean" in key).fill_(7)
    if assign:
        state = {key: value for key, value in state.items() if "running" in key}
    part(guard.model).load_state_dict(state, assign=assign, strict=False)
    assert guarded_step(guard, 1, "input").skipped
    assert guard.model[1].running_mean.tolist() == [7] * 8


def test_a_layer_that_is_swapped_in_is_protected(guard_with):
    guard = guard_with(None)
    guard.model[1] = nn.BatchNorm1d(8, affine=False)
    guarded_step(guard, 1)
    before = copy.deepcopy(guard.model[1].state_dict())
    guarded_step(guard, 2, "input")
    assert_identical(guard.model[1].state_dict(), before)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_protected():
    model = torch.jit.script(make_model())
    guard = StepGuard(model, torch.optim.SGD(model.parameters()))
    before = copy.deepcopy(model.state_dict())
    model(torch.full((3, 5), math.nan)).sum().backward()
    assert guard.step().skipped
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_guarded_model_can_be_copied_and_the_copy_is_on_its_own(duplicate):
    guard = make_guard(check_loss=True)
    twin = duplicate(guard.model)
    guard.model[1].running_mean.data.fill_(3)
    twin.load_state_dict(guard.model.state_dict())
    guarded_step(guard, 0, "loss")
    assert guard.model[1].running_mean.tolist() == [0] * 8


def test_a_discarded_guard_leaves_nothing_on_the_model():
    guard = make_guard()
    model = guard.model
    assert model[1]._load_state_dict_post_hooks
    del guard
    assert not model[1]._load_state_dict_post_hooks and not model._forward_pre_hooks


def test_a_guarded_model_is_saved_without_numguard():
    guard = make_guard()
    guarded_step(guard, 0)
    saved = pickle.dumps(guard.model)
    assert b"numguard" not in saved
    assert not pickle.loads(saved).load_state_dict(guard.model.state_dict()).missing_keys


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_copied_guard_protects_its_own_model(duplicate, loaded):
    original = make_guard()
    guard = duplicate(original)
    if loaded:
        guard.model.load_state_dict({"1.running_mean": torch.full((8,), 7.0)}, strict=False)
    assert guarded_step(guard, 0, "input").skipped
    assert guard.model[1].running_mean.tolist() == [7 * loaded] * 8
    assert original.model[1].running_mean.tolist() == [0] * 8


@pytest.mark.parametrize("ignore", [(), "*.running_var"])
def test_loading_a_state_dict_does_work_in_proportion_to_the_model(monkeypatch, ignore):
    model = nn.Sequential(*(nn.BatchNorm1d(1) for _ in range(50)))
    guard = StepGuard(model, torch.optim.SGD(model.parameters()), ignore=ignore)
    looks, own_buffers = [], for_training.own_buffers
    monkeypatch.setattr(for_training, "own_buffers", lambda x: looks.append(x) or own_buffers(x))
    guard.model.load_state_dict(model.state_dict())
    assert 50 <= len(looks) <= 10 * 50


def step_writing(guard, value, poison=None, name="extra"):
    guard.model.zero_grad()
    loss = backward(guard.model, 0, poison)
    guard.model.get_buffer(name)[0] = value
    return guard.step(loss)


@pytest.mark.parametrize("lenient", [False, True])
def test_a_lenient_guard_takes_an_infinity_from_the_loop_as_meant(guard_with, lenient):
    guard = guard_with(torch.zeros(2), lenient=lenient)
    guard.model.extra.fill_(math.inf)
    assert guarded_step(guard, 1).skipped != lenient
    assert guarded_step(guard, 2, "input").skipped and not guarded_step(guard, 3).skipped
    assert guard.model.extra.isinf().all() == lenient


def test_a_lenient_guard_still_checks_what_the_loop_writes_otherwise(guard_with):
    guard = guard_with(torch.zeros(2), lenient=True)
    guard.model.extra.fill_(1)
    assert step_writing(guard, math.inf).cause == "buffer"
    guarded_step(guard, 1)
    guard.model.extra.fill_(math.nan)
    assert guarded_step(guard, 2).cause == "buffer"


@pytest.mark.parametrize(
    ("name", "value", "poison", "causes"),
    [
        ("extra", math.inf, None, [None, None, None]),
        ("extra", math.inf, "input", ["loss", None, "buffer"]),
        ("extra", math.nan, None, ["buffer", None, "buffer"]),
        ("1.running_var", math.inf, None, ["buffer", None, "buffer"]),
    ],
)
@pytest.mark.parametrize("defer", [False, True])
def test_a_lenient_guard_takes_an_infinity_in_a_sound_first_step_as_meant(
    defer, name, value, poison, causes
):
    model = make_model()
    model.register_buffer("extra", torch.ones(2))
    guard = StepGuard(
        model, torch.optim.SGD(model.parameters(), fused=True), defer=defer, lenient=True
    )
    results = step_writing(guard, value, poison, name), guarded_step(guard, 1)
    assert [each.cause for each in (*results, step_writing(guard, value, None, name))] == causes


def test_a_lenient_guard_gives_up_on_a_buffer_that_alone_spoils_two_steps(guard_with, caplog):
    guard = guard_with(torch.zeros(2), lenient=True)
    assert all(step_writing(guard, math.nan, "input").skipped for _ in range(3))
    assert [step_writing(guard, math.nan).skipped for _ in range(4)] == [True, True, False, False]
    assert caplog.text.count("no longer checked") == 1
    assert guarded_step(guard, 1, "buffer").skipped
    strict = guard_with(torch.zeros(2))
    assert all(step_writing(strict, math.nan).skipped for _ in range(4))
