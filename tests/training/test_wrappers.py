"""`StepGuard` over optimizers that Accelerate or Fabric has wrapped."""

import pytest
import torch

from numguard import StepGuard, protect
from tests.training.runs import assert_identical, make_batch, make_model


@pytest.fixture
def accelerate():
    module = pytest.importorskip("accelerate")
    yield module
    module.state.AcceleratorState._reset_state(True)
    module.state.GradientState._reset_state()


def train(accelerate, batches, micro_batches, scaled, clip=None, guard_options=None):
    """A batch is an index, and a number that is added to its loss."""
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=micro_batches)
    if scaled:  # Accelerate makes a scaler only on a GPU
        accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    model = make_model()
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer, scheduler = accelerator.prepare(
        inner, torch.optim.lr_scheduler.StepLR(inner, 1, 0.9)
    )
    guard = (
        None
        if guard_options is None
        else StepGuard(model, optimizer, check_loss=True, **guard_options)
    )
    for index, offset in batches:
        with accelerator.accumulate(model):
            inputs, targets = make_batch(index)
            loss = (model(inputs) - targets).square().mean() + offset
            accelerator.backward(loss)
            if clip and accelerator.sync_gradients:
                if scaled:
                    accelerator.scaler.unscale_(inner)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step() if guard is None else guard.step(loss)
            scheduler.step()
            optimizer.zero_grad()
    return [model.state_dict(), scaled and accelerator.scaler.state_dict()], guard


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("micro_batches", [1, 4])
def test_accelerate_ends_as_it_does_without_the_bad_step(accelerate, micro_batches, scaled, clip):
    good = [(index, 0.0) for index in range(12)]
    bad = [(50, torch.nan)] + [(51, 0.0)] * (micro_batches - 1)
    plain, _ = train(accelerate, good, micro_batches, scaled, clip)
    guarded, guard = train(accelerate, good[:4] + bad + good[4:], micro_batches, scaled, clip, {})
    assert_identical(guarded, plain)
    assert (guard.steps, guard.skipped_steps) == (12 // micro_batches + 1, 1)


def test_only_the_whole_accumulation_is_clipped(accelerate):
    batches = [(index, 0.0) for index in range(8)]
    plain, _ = train(accelerate, batches, 4, True, clip=0.1)
    guarded, _ = train(accelerate, batches, 4, True, guard_options={"max_grad_norm": 0.1})
    torch.testing.assert_close(guarded[0], plain[0])


def test_a_second_scaler_is_refused(accelerate):
    with pytest.raises(ValueError, match="another scaler"):
        train(accelerate, [], 1, True, guard_options={"scaler": torch.amp.GradScaler("cpu")})


@pytest.mark.parametrize("fused", [False, True])
def test_fabric_unscales_once(fused):
    fabric = pytest.importorskip("lightning.fabric")
    scaler = torch.amp.GradScaler("cpu")
    precision = fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    runner = fabric.Fabric(accelerator="cpu", plugins=precision)
    model = torch.nn.ParameterDict({"weight": torch.zeros(1)})
    optimizer = runner.setup_optimizers(torch.optim.SGD(model.parameters(), lr=1, fused=fused))
    scaler.scale(model["weight"].sum() / 2).backward()
    StepGuard(model, optimizer, scaler=scaler).step()
    assert model["weight"].item() == -0.5


def train_with_loader(accelerate, folder, depths, way, glitches=0, resume=False):
    class Tracker(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, None

        def log(self, values, step=None):
            logged.append(values)

    logged, model = [], make_model()
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=3, log_with=Tracker()
    )
    accelerator.init_trackers("run")
    inner = torch.optim.Adam(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(list(enumerate(depths)), batch_size=1)
    scheduler = torch.optim.lr_scheduler.StepLR(inner, 1, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, inner, loader, scheduler)
    guard = None if way == "plain" else protect(model, optimizer)
    if guard is not None:
        accelerator.register_for_checkpointing(guard)
    if resume:
        accelerator.load_state(folder)
    for index, depth in guard.watch(loader) if way == "watched" else loader:
        with accelerator.accumulate(model):
            if depth == 2 and glitches:
                glitches, depth = glitches - 1, depth * 0
            outputs = model(make_batch(int(index))[0])
            accelerator.backward((outputs / depth.float().clamp(max=1)).square().mean())
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    if guard is not None:
        accelerator.log(guard.metrics())
        accelerator.save_state(folder)
    return [each.state_dict() for each in (model, optimizer, scheduler)], guard, logged


@pytest.mark.parametrize("bad", [3, 6, 7])
def test_accelerate_replays_logs_and_resumes(accelerate, tmp_path, bad):
    def train(depth, *arguments, **options):
        depths = [depth if at == bad else 1.0 for at in range(8)]
        return train_with_loader(accelerate, tmp_path, depths, *arguments, **options)

    transient, guard, _ = train(2.0, "watched", glitches=1)
    assert_identical(transient, train(0.0, "protected")[0])
    assert [each.reproduced for each in guard.incidents] == [False]
    poisoned, guard, logged = train(0.0, "watched")
    assert_identical(poisoned, train(0.0, "protected")[0])
    assert [(each.step, each.origin.op) for each in guard.incidents] == [(bad // 3 + 1, "div")]
    assert logged[0]["skipped_steps"] == 1
    resumed = train(1.0, "watched", resume=True)[1]
    assert (resumed.steps, resumed.skipped_steps) == (6, 1)
