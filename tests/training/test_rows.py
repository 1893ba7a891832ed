"""`rows=`: one degenerate point does not stop the others."""

import math
import pickle

import pytest
import torch
from torch import nn

from numguard import StepGuard, TrainingStalledError, remap_optimizer_rows
from tests.training.runs import assert_identical, guarded_step, kind, make_guard

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.fixture(params=[False, True], ids=["host", "deferred"])
def defer(request):
    return request.param


def make_cloud(**options):
    torch.manual_seed(0)
    cloud = nn.ParameterDict({"xyz": torch.rand(100, 3) + 1, "gain": torch.ones(())})
    cloud["xyz"].data[7, 2] = 0
    return StepGuard(cloud, torch.optim.Adam(cloud.parameters(), 0.01, fused=True), **options)


def project(guard, factor=1.0):
    guard.model.zero_grad()
    xyz = guard.model["xyz"]
    loss = (
        (xyz[:, :2] / xyz[:, 2:])[xyz[:, 2] > 0.01].square().mean() * guard.model["gain"] * factor
    )
    loss.backward()
    return loss


def marked(guard, **options):
    return guard.bad_rows("xyz", **options).nonzero().flatten().tolist()


@pytest.mark.parametrize("rows", ["*", ["xyz"]])
def test_the_other_rows_train_as_without_a_guard(defer, rows, caplog):
    guard, plain = make_cloud(rows=rows, defer=defer), make_cloud()
    start = guard.model["xyz"].detach().clone()
    for _ in range(5):
        guard.step(project(guard))
        project(plain)
        plain.optimizers[0].step()
    bad = guard.bad_rows("xyz")
    assert marked(guard) == [7] and guard.skipped_steps == 0
    assert_identical(guard.model["xyz"][~bad], plain.model["xyz"][~bad])
    assert_identical(guard.model["xyz"][bad], start[bad])
    assert guard.metrics()["zeroed_rows"] == 5 and len(caplog.records) == 3


def test_a_bad_batch_is_skipped_and_marks_no_row(defer):
    guard = make_cloud(rows="*", defer=defer)
    guard.step(project(guard))
    assert guard.step(project(guard, math.nan)).cause == "loss"
    guard.flush()
    assert marked(guard) == [7] and guard.metrics()["zeroed_rows"] == 1


def test_other_parameters_still_skip_the_step(defer):
    guard = make_guard(rows="0.weight", fused=True, defer=defer)
    assert [guarded_step(guard, 0, each).cause for each in (None, "gradient")] == [None, "gradient"]


@pytest.mark.parametrize("fresh_by", ["reset", "replacing"])
def test_the_mask_gathers_until_it_starts_afresh(fresh_by):
    guard = make_cloud(rows="xyz")
    guard.step(project(guard))
    old = guard.model["xyz"]
    old.data[7, 2], old.data[9, 2] = 1, 0
    guard.step(project(guard))
    assert marked(guard, reset=fresh_by == "reset") == [7, 9]
    if fresh_by == "replacing":
        guard.model["xyz"] = nn.Parameter(old.detach().flip(0))
        remap_optimizer_rows(guard.optimizers[0], old, guard.model["xyz"], list(range(100))[::-1])
    assert marked(guard) == []


@pytest.mark.parametrize("shape", [(4,), (4, 2, 3), (4, 0), (0, 3)])
def test_rows_of_any_shape(shape):
    model = nn.ParameterDict({"xyz": torch.zeros(shape)})
    guard = StepGuard(model, torch.optim.SGD(model.parameters()), rows="*")
    model["xyz"].grad = torch.ones(shape)
    model["xyz"].grad.view(-1)[-1:] = math.inf
    assert not guard.step().skipped
    assert marked(guard) == [3] * bool(math.prod(shape))
    assert marked(pickle.loads(pickle.dumps(guard))) == []


def test_a_stall_suggests_rows_only_where_they_would_help():
    guard = make_cloud(max_consecutive_skips=1)
    with pytest.raises(TrainingStalledError, match=r"rows=\['xyz'\]"):
        guard.step(project(guard))
    with pytest.raises(TrainingStalledError) as info:
        guard.step(project(guard, math.nan))
    assert "rows=" not in str(info.value)


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match=r"'means'.*xyz"):
        make_cloud(rows=["xyz", "means"])
    with pytest.raises(TypeError, match="rows must list names"):
        make_cloud(rows=[0])
    with pytest.raises(ValueError, match="scaler"):
        make_cloud(rows="*", scaler=torch.amp.GradScaler(kind()))
    with pytest.raises(ValueError, match="built with rows"):
        make_cloud().bad_rows("xyz")
    with pytest.raises(ValueError, match="not among"):
        make_cloud(rows="*").bad_rows("gain")
