"""What `StepGuard` reports, logs, counts and refuses."""

import gc
import io
import logging
import math
import pickle
import weakref
from pathlib import Path
from types import FunctionType, ModuleType

import pytest
import torch
from torch import nn

import numguard
from numguard import (
    MissingGradientError,
    OptimizerStateError,
    StepGuard,
    TrainingStalledError,
)
from tests.training.runs import (
    assert_identical,
    backward,
    guarded_step,
    kind,
    make_guard,
    make_model,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("on_device")


@pytest.mark.parametrize(
    ("poison", "name", "index"),
    [
        ("loss", "loss", ()),
        ("gradient", "3.weight.grad", (0, 4)),
        ("buffer", "1.running_var", (5,)),
    ],
)
def test_the_report_and_the_log_name_the_step_and_the_tensor(poison, name, index, caplog):
    guard = make_guard(check_loss=True)
    assert guarded_step(guard, 0).report.ok
    assert not caplog.records
    result = guarded_step(guard, 1, poison)
    assert [(bad.name, bad.first_index) for bad in result.report.bad] == [(name, index)]
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("numguard", logging.WARNING)
    for part in ("step 2 skipped", f"{poison} is not finite", name, "numguard.trace"):
        assert part in record.getMessage()


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda loss: {"mesh": loss, "edge": loss * math.nan}, ["loss.edge"]),
        (lambda loss: [loss, loss * math.inf], ["loss[1]"]),
        (lambda loss: math.nan, ["loss"]),
        (lambda loss: loss.item(), []),
        (lambda loss: None, []),
    ],
)
def test_the_forms_of_a_loss(wrap, names):
    guard = make_guard(check_loss=True)
    result = guard.step(wrap(backward(guard.model, 0)))
    assert [bad.name for bad in result.report.bad] == names
    assert result.skipped == bool(names)


def test_the_log_quotes_the_ledger(caplog):
    numguard.events(reset=True)
    numguard.check_finite_(torch.full((3,), math.nan), on_bad="fill", name="depth")
    guarded_step(make_guard(check_loss=True), 0, "loss")
    assert "depth nonfinite_input 3" in caplog.text


def test_the_log_quotes_only_the_largest_counts(caplog):
    for count in range(1, 101):
        numguard.check_finite_(torch.full((count,), math.nan), on_bad="fill", name=f"ray{count}")
    guarded_step(make_guard(check_loss=True), 0, "loss")
    assert "have repaired: ray100 nonfinite_input 100, ray99 " in caplog.text
    assert "ray93 nonfinite_input 93 and 92 more." in caplog.text


def test_a_long_run_of_skips_is_logged_whole_but_warns_rarely(caplog):
    caplog.set_level(logging.DEBUG, "numguard")
    guard = make_guard(max_consecutive_skips=None, check_loss=True)
    for index in range(70):
        guarded_step(guard, index, "loss")
    warned = [at + 1 for at, each in enumerate(caplog.records) if each.levelno == logging.WARNING]
    assert len(caplog.records) == 70
    assert warned == [1, 2, 3, 4, 8, 16, 32, 64]
    guarded_step(guard, 0)
    assert "step 71 is good again, after 70 skips" in caplog.text


def test_the_skip_that_reaches_the_limit_raises():
    guard = make_guard(max_consecutive_skips=3, check_loss=True)
    for poison in ("loss", "loss", None, "loss", "buffer"):
        guarded_step(guard, 0, poison)
    before = snapshot(guard.model, guard.optimizers[0])
    with pytest.raises(
        TrainingStalledError, match=r"(?s)3 steps in a row.*step 6.*3\.weight"
    ) as info:
        guarded_step(guard, 0, "gradient")
    assert pickle.loads(pickle.dumps(info.value)).report.bad[0].name == "3.weight.grad"
    assert_identical(snapshot(guard.model, guard.optimizers[0]), before)
    assert not guarded_step(guard, 0).skipped
    assert guard.consecutive_skips == 0


def test_gradients_are_left_for_the_caller_and_not_kept():
    guard = make_guard(max_grad_norm=1.0)
    results = [guarded_step(guard, 0), guarded_step(guard, 1, "gradient")]
    assert guard.model[3].weight.grad[0, 4] == math.inf
    gradients = [weakref.ref(parameter.grad) for parameter in guard.model.parameters()]
    guard.model.zero_grad()
    assert [result.skipped for result in results] == [False, True]
    assert all(gradient() is None for gradient in gradients)


@pytest.mark.parametrize("defer", [False, True])
def test_the_guard_holds_no_copy_of_parameters_or_gradients(defer):
    def storages_behind(*roots):
        pending, seen, storages = list(roots), set(), {}
        while pending:
            item = pending.pop()
            if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
                seen.add(id(item))
                pending += gc.get_referents(item)
                if isinstance(item, torch.Tensor):
                    storages[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        return storages

    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(torch.randn(4, 512)).square().sum().backward()
    optimizer.step()
    guard = StepGuard(model, optimizer, max_grad_norm=1.0, defer=defer)
    results = [guard.step() for _ in range(3)]
    buffers = sum(buffer.nbytes for buffer in model.buffers())
    theirs = storages_behind(model, optimizer, *(each.grad for each in model.parameters()))
    extra = sum(size for at, size in storages_behind(guard, results).items() if at not in theirs)
    assert buffers <= extra < buffers + min(each.nbytes for each in model.parameters())


def two_optimizers(**options):
    model = make_model()
    optimizers = [torch.optim.Adam(model[:3].parameters()), torch.optim.SGD(model[3].parameters())]
    return StepGuard(model, optimizers, **options)


def test_a_list_of_optimizers_steps_and_skips_together():
    guard = two_optimizers()
    start = [guard.model[at].weight.clone() for at in (0, 3)]
    assert guarded_step(guard, 0, "gradient").skipped
    assert_identical([guard.model[at].weight for at in (0, 3)], start)
    guarded_step(guard, 0)
    assert not any(map(torch.equal, [guard.model[at].weight for at in (0, 3)], start))


def test_optimizers_that_take_turns_stall_separately():
    guard = two_optimizers(max_consecutive_skips=2)
    body, head = guard.optimizers
    start = guard.model[3].weight.clone()
    loss = backward(guard.model, 0, "gradient")
    assert guard.step(loss, only=head).skipped
    assert not guard.step(loss, only=body).skipped
    assert torch.equal(guard.model[3].weight, start)
    with pytest.raises(TrainingStalledError):
        guard.step(loss, only=head)
    with pytest.raises(ValueError, match="not built with"):
        guard.step(only=torch.optim.SGD(guard.model.parameters()))


def test_an_idle_optimizer_is_named_and_nothing_steps():
    guard = two_optimizers()
    start = guard.model[3].weight.clone()
    loss = guard.model[3](torch.ones(8)).sum()
    loss.backward()
    with pytest.raises(MissingGradientError, match=r"optimizer 0 \(Adam\) has no gradient") as info:
        guard.step(loss)
    assert {(each.name, each.reason) for each in info.value.missing} == {
        (name, "not_in_graph") for name in ("0.weight", "0.bias", "1.weight", "1.bias")
    }
    assert torch.equal(guard.model[3].weight, start)


def test_a_custom_clip_sees_only_checked_gradients():
    guard = make_guard(torch.optim.SGD)
    start = guard.model[3].weight.clone()

    def clip():
        nn.utils.clip_grad_value_(guard.model.parameters(), 1e-3)

    assert guard.step(backward(guard.model, 0, "gradient"), clip=clip).skipped
    guard.model.zero_grad()
    guard.step(backward(guard.model, 0), clip=clip)
    assert 0 < (guard.model[3].weight - start).abs().max() < 1.1e-5


def test_keyword_arguments_reach_the_optimizer():
    class Selective(torch.optim.SGD):
        def step(self, visibility):
            self.param_groups[0]["params"][0].grad[~visibility] = 0
            super().step()

    model = nn.ParameterDict({"points": torch.zeros(2)})
    guard = StepGuard(model, Selective(model.parameters(), lr=1))
    model["points"].sum().backward()
    guard.step(step_kwargs={"visibility": torch.tensor([True, False])})
    assert model["points"].tolist() == [-1, 0]


def test_groups_added_later_and_parameters_outside_the_model_are_checked():
    guard = make_guard()
    guarded_step(guard, 0)
    temperature = nn.Parameter(torch.ones(()))
    guard.optimizers[0].add_param_group({"params": [temperature]})
    temperature.grad = torch.tensor(math.nan)
    assert [bad.name for bad in guarded_step(guard, 1).report.bad] == ["param_groups[1][0].grad"]


def test_a_replaced_layer_is_pointed_out_once(caplog):
    guard = make_guard(check_every=1)
    guard.model[3] = nn.Linear(8, 2)
    for index in range(3):
        guarded_step(guard, index)
    (record,) = caplog.records
    assert "param_groups[0][4], param_groups[0][5], which the model does not" in record.getMessage()


def test_adam_in_float16_is_caught_after_the_first_step_that_is_taken():
    model = nn.Linear(2, 1).half()
    guard = StepGuard(model, torch.optim.Adam(model.parameters()), check_loss=True)
    model(torch.tensor([1.0, 0.0]).half()).sum().backward()
    assert guard.step(math.nan).skipped
    with pytest.raises(OptimizerStateError, match=r"(?s)after step 2.*weight.*float32") as info:
        guard.step()
    assert info.value.report.bad[0].first_index == (0, 1)


@pytest.mark.parametrize("defer", [False, True])
def test_an_overflowed_second_moment_is_caught_at_the_hundredth_step(defer):
    model = nn.Linear(2, 1)
    guard = StepGuard(model, torch.optim.Adam(model.parameters(), fused=True), defer=defer)
    model.weight.grad = torch.ones(1, 2)
    for step in range(1, 100):
        model.weight.grad.fill_(1e30 if step == 2 else 1.0)
        assert not guard.step(clip=lambda: None).skipped  # a clip is trusted with huge gradients
    with pytest.raises(OptimizerStateError, match=r"(?s)after step 100.*weight\.exp_avg_sq"):
        guard.step()


def test_ignore_also_covers_a_parameter_that_is_meant_to_be_infinite():
    model = nn.ParameterDict({"prior": torch.tensor([0.0, -math.inf]), "bias": torch.zeros(2)})
    (model["prior"] + model["bias"]).softmax(0)[0].backward()
    optimizer = torch.optim.SGD(model.parameters())
    assert not StepGuard(model, optimizer, ignore="prior").step().skipped
    with pytest.raises(OptimizerStateError, match="prior"):
        StepGuard(model, optimizer).step()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"max_grad_norm": math.nan}, ValueError, "max_grad_norm"),
        ({"max_consecutive_skips": 0}, ValueError, "max_consecutive_skips"),
        ({"min_scale": math.inf}, ValueError, "min_scale"),
        ({"check_every": "often"}, TypeError, "check_every"),
        ({"scaler": True}, TypeError, "GradScaler"),
        ({"ignore": [3]}, TypeError, "ignore"),
        ({"max_skip_rate": 0}, ValueError, "max_skip_rate"),
        ({"max_skip_rate": 5}, ValueError, "share"),
        ({"spikes": -1}, ValueError, "spikes"),
        ({"spikes": True}, TypeError, "deviations"),
        ({"defer": True}, ValueError, "fused=True"),
    ],
)
def test_bad_options_are_refused(options, error, cause):
    with pytest.raises(error, match=cause):
        make_guard(**options)


def test_bad_models_and_optimizers_are_refused():
    model = make_model()
    adam = torch.optim.Adam(model.parameters())
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        StepGuard(adam, model)
    with pytest.raises(TypeError, match="optimizer must be"):
        StepGuard(model, model.parameters())
    with pytest.raises(ValueError, match="twice"):
        StepGuard(model, [adam, adam])
    with pytest.raises(ValueError, match="empty"):
        StepGuard(model, [])


def test_the_counters_survive_a_checkpoint():
    guard = make_guard(check_loss=True)
    for poison in ("loss", None, "loss", "loss"):
        guarded_step(guard, 0, poison)
    file = io.BytesIO()
    torch.save(guard.state_dict(), file)
    file.seek(0)
    resumed = make_guard(max_consecutive_skips=3, check_loss=True)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    assert (resumed.steps, resumed.skipped_steps, resumed.consecutive_skips) == (4, 3, 2)
    with pytest.raises(TrainingStalledError, match="step 5"):
        guarded_step(resumed, 0, "loss")


def test_the_stored_guard_state_of_format_1_opens():
    guard = make_guard()
    stored = torch.load(Path(__file__).parent / "fixtures" / "format_1.pt", weights_only=True)
    guard.load_state_dict(stored["guard"])
    assert (guard.steps, guard.skipped_steps, guard.consecutive_skips) == (5, 2, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"numguard_format": 99}, "Upgrade numguard"), ({"consecutive_skips": None}, "consecutive")],
)
def test_foreign_guard_state_is_refused_whole(change, cause):
    guard = make_guard()
    with pytest.raises(ValueError, match=cause):
        guard.load_state_dict({**guard.state_dict(), "steps": 7, **change})
    assert guard.steps == 0


def test_a_compiled_model_is_guarded_under_its_plain_names():
    model = make_model()
    compiled = torch.compile(model, backend="eager")
    guard = StepGuard(compiled, torch.optim.SGD(model.parameters()), ignore="1.running_mean")
    loss = compiled(torch.full((3, 5), math.nan)).sum()
    loss.backward()
    assert guard.step(loss).skipped
    assert model[1].running_var.isfinite().all() and model[1].running_mean.isnan().all()


def test_a_step_inside_a_compiled_function_runs_outside_the_graph():
    guard, graphs = make_guard(check_loss=True), []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def finish(loss):
        return guard.step(loss)

    skipped = [finish(backward(guard.model, 0, poison)).skipped for poison in (None, "loss", None)]
    assert skipped == [False, True, False] and not graphs


def test_a_healthy_step_inside_trace_raises_no_alarm():
    scaler = torch.amp.GradScaler(kind(), init_scale=2.0**20)
    guard = make_guard(scaler=scaler, max_grad_norm=1.0)
    with numguard.trace(guard.model, scaler=scaler):
        skipped = [guarded_step(guard, index, scaler=scaler).skipped for index in range(8)]
    assert skipped[0] and not skipped[-1]
