"""`GuardCallback` in a real `Trainer`."""

import pickle

import pytest
import torch

from numguard import (
    MissingGradientError,
    NumguardWarning,
    OptimizerStateError,
    TrainingStalledError,
)
from tests.training.closure_optimizers import Polyak, Sharpness
from tests.training.runs import assert_identical

pl = pytest.importorskip("lightning.pytorch")
from numguard.lightning import GuardCallback  # noqa: E402
from tests.training.lightning_runs import Regression, fit  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:lightning"),
]


class TakingTurns(Regression):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        heads = [*self.left.parameters(), *self.right.parameters()]
        return torch.optim.Adam(self.body.parameters()), torch.optim.SGD(heads, momentum=0.9)


def assert_same_weights(trainer, other):
    assert_identical(dict(trainer.model.state_dict()), dict(other.model.state_dict()))


@pytest.mark.parametrize("poison", ["input", "loss", "gradient", "buffer"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.05},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed"},
    ],
    ids=["plain", "norm", "value", "bf16"],
)
def test_poisoned_batches_leave_no_trace(poison, options, caplog):
    callback = GuardCallback(check_loss=True)
    guarded = fit(Regression(), [poison, "none", poison, "none"], callback, **options)
    assert_same_weights(guarded, fit(Regression(), [None, "none", None, "none"], **options))
    assert (callback.guard.steps, callback.guard.skipped_steps) == (4, 2)
    assert "step 3 skipped" in caplog.text
    assert poison != "gradient" or "1 of" in caplog.text


def test_a_bad_loss_early_in_an_accumulation_drops_it():
    poisons = ["none", "none", "loss", "none", "none", "declined"]
    guarded = fit(Regression(), poisons, GuardCallback(check_loss=True), accumulate_grad_batches=2)
    poisons[2:4] = None, None
    assert_same_weights(guarded, fit(Regression(), poisons, accumulate_grad_batches=2))


@pytest.mark.parametrize(("fused", "clip"), [(None, None), (None, 0.05), (True, None)])
def test_float16_with_a_scaler_equals_the_unguarded_run_without_the_bad_batch(fused, clip):
    options = {"scale": 3e6, "gradient_clip_val": clip}
    callback, module, twin = GuardCallback(), Regression(fused=fused), Regression(fused=fused)
    guarded = fit(module, ["none"] * 11 + ["input", "declined", "none"], callback, **options)
    plain = fit(twin, ["none"] * 11 + [None, None, "none"], **options)
    assert_same_weights(guarded, plain)
    assert guarded.precision_plugin.state_dict() == plain.precision_plugin.state_dict()
    assert_identical(module.seen_by_hook[-1], twin.seen_by_hook[-1])
    assert 1 < callback.guard.skipped_steps < 10


@pytest.mark.parametrize("poison", ["input", "loss"])
def test_manual_optimization_with_two_optimizers(poison):
    guarded = fit(TakingTurns(), ["none", poison, "none"], GuardCallback(check_loss=True))
    assert_same_weights(guarded, fit(TakingTurns(), ["none", None, "none"]))


class Evaluating(Regression):
    def __init__(self, optimizer):
        super().__init__()
        self.configure_optimizers = lambda: optimizer(self.parameters())


class Climbing(Evaluating):
    """SAM needs a gradient before its step, and so manual optimization."""

    def __init__(self, uses_wrapper):
        super().__init__(Sharpness)
        self.automatic_optimization, self.uses_wrapper = False, uses_wrapper

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        optimizer = self.optimizers(use_pl_optimizer=self.uses_wrapper)
        optimizer.step(closure=lambda: self.manual_backward(self.loss(batch)))


EVALUATING = {
    "LBFGS": lambda: Evaluating(lambda x: torch.optim.LBFGS(x, lr=0.1, max_iter=3)),
    "Polyak": lambda: Evaluating(Polyak),
    "SAM": lambda: Climbing(True),
    "raw SAM": lambda: Climbing(False),
}


@pytest.mark.parametrize("bad", [None, 0, 2, 3])
@pytest.mark.parametrize("name", EVALUATING)
@pytest.mark.each_value_once
def test_an_optimizer_that_evaluates_the_loss_itself_loses_only_its_bad_batch(name, bad):
    def train(poison, callback=None):
        options = {} if "SAM" in name else {"gradient_clip_val": 0.5}
        poisons = [poison if at == bad else "none" for at in range(5)]
        return fit(EVALUATING[name](), poisons, callback, **options)

    callback = GuardCallback()
    guarded, plain = train("input", callback), train(None)
    assert_same_weights(guarded, plain)
    assert (callback.guard.steps, callback.guard.skipped_steps) == (5, bad is not None)
    assert [each.reproduced for each in callback.guard.incidents] == [True] * (bad is not None)
    if bad is None:
        assert_identical(guarded.model.seen_by_hook, plain.model.seen_by_hook)


def test_errors_reach_the_caller_and_a_deferred_one_is_not_lost_at_the_end():
    with pytest.raises(MissingGradientError, match=r"not_in_graph.*body\.0\.weight"):
        fit(Regression(), ["detached"], GuardCallback(lenient=False))
    callback = GuardCallback(max_consecutive_skips=2, defer=True, check_loss=True)
    with pytest.raises(TrainingStalledError, match="step 3"):
        fit(Regression(fused=True), ["none", "loss", "loss"], callback)


def test_the_trainer_is_left_as_it_was_and_the_callback_pickles():
    callback = GuardCallback(check_loss=True)
    trainer = fit(Regression(), ["loss", "none"], callback)
    overridden = {"optimizer_step", "pre_backward", "clip_gradients", "load_optimizer_state_dict"}
    overridden.add("clip_grad_by_value")
    assert not overridden & {*vars(trainer.precision_plugin), *vars(trainer.strategy)}
    assert pickle.loads(pickle.dumps(callback)).state_dict()["skipped_steps"] == 1


@pytest.mark.parametrize("saved_with_callback", [True, False])
def test_a_reordered_module_resumes_as_if_nothing_had_moved(saved_with_callback, tmp_path):
    poisons, path = ["none"] * 3, tmp_path / "last.ckpt"
    fit(Regression(), poisons, GuardCallback() if saved_with_callback else None).save_checkpoint(
        path
    )
    stored = torch.load(path, weights_only=True)["optimizer_states"][0]
    assert ("numguard_format" in stored) == saved_with_callback

    callback = GuardCallback()
    resumed = fit(Regression(("body", "right", "left")), poisons, callback, path, epochs=2)
    assert_same_weights(resumed, fit(Regression(), poisons, epochs=2))
    (report,) = callback.load_reports
    assert (report.verified, len(report.moved)) == (saved_with_callback, 4)
    assert callback.guard.steps == (6 if saved_with_callback else 3)


class OwnOrder(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.ones(1))
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["constant"]

    def configure_optimizers(self):
        parts = self.body, self.right, self.left
        return torch.optim.Adam([each for part in parts for each in part.parameters()])


def test_an_unchanged_module_keeps_its_optimizers_own_order(tmp_path):
    poisons, path = ["none"] * 2, tmp_path / "last.ckpt"
    fit(OwnOrder(), poisons).save_checkpoint(path)
    resumed = fit(OwnOrder(), poisons, GuardCallback(), path, epochs=2)
    assert_same_weights(resumed, fit(OwnOrder(), poisons, epochs=2))


class HeadsOnly(Regression):
    def configure_optimizers(self):
        return torch.optim.Adam([*self.left.parameters(), *self.right.parameters()])


def test_a_body_unfrozen_on_resume_is_refused_by_name_or_reset(tmp_path):
    path = tmp_path / "last.ckpt"
    fit(HeadsOnly(), ["none"], GuardCallback()).save_checkpoint(path)
    with pytest.raises(OptimizerStateError, match=r"body\.0\.weight"):
        fit(Regression(), ["none"], GuardCallback(), path, epochs=2)
    module = Regression()
    state = fit(module, ["none"], GuardCallback(on_mismatch="reset"), path, 2).optimizers[0].state
    assert (state[module.left.bias]["step"], state[module.body[0].bias]["step"]) == (2, 1)


def test_what_cannot_be_guarded_runs_as_it_would_with_one_warning():
    class OwnStep(pl.plugins.Precision):
        def optimizer_step(self, optimizer, model, closure):
            return optimizer.step(closure)

    with pytest.warns(NumguardWarning, match="OwnStep steps the optimizer in its own") as caught:
        guarded = fit(Regression(), ["none"] * 2, GuardCallback(), epochs=2, plugins=OwnStep())
    assert [each.category for each in caught].count(NumguardWarning) == 1
    assert_same_weights(guarded, fit(Regression(), ["none"] * 2, epochs=2, plugins=OwnStep()))
    with pytest.raises(TypeError, match="scaler is the Trainer's"):
        GuardCallback(scaler=None)


class ByHand(Regression):
    """Clips by value itself, and gives its optimizer an argument."""

    class Damped(torch.optim.SGD):
        def step(self, closure=None, *, rate):
            self.param_groups[0]["lr"] = rate
            return super().step(closure)

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        if self.poison == "before clipping":
            self.left.bias.grad[0] = torch.inf
        self.clip_gradients(self.optimizers(), 0.01, "value")
        self.optimizers().step(rate=0.5)

    def configure_optimizers(self):
        return self.Damped(self.parameters())


def test_step_arguments_pass_and_clipping_by_value_hides_no_infinity():
    callback = GuardCallback()
    guarded = fit(ByHand(), ["none", "none", "before clipping"], callback)
    assert_same_weights(guarded, fit(ByHand(), ["none", "none"]))
    assert [bad.name for bad in callback.last_result.report.bad] == ["left.bias.grad"]


def test_the_hook_before_a_step_runs_for_a_declined_batch_too():
    class Counting(Regression):
        calls = 0

        def on_before_optimizer_step(self, optimizer):
            self.calls += 1

    guarded, plain = (
        fit(Counting(), ["none", "declined"], each) for each in (GuardCallback(), None)
    )
    assert guarded.model.calls == plain.model.calls == 2


def test_a_checkpoint_resumes_without_the_callback_and_takes_new_groups(tmp_path):
    class Unfreezing(pl.callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.body)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.body, optimizer)

    path = tmp_path / "last.ckpt"
    fit(HeadsOnly(), ["none"], [Unfreezing(), GuardCallback()]).save_checkpoint(path)
    resumed = fit(HeadsOnly(), ["none"], Unfreezing(), path, epochs=2)
    assert_same_weights(resumed, fit(HeadsOnly(), ["none"], Unfreezing(), epochs=2))
    assert len(resumed.optimizers[0].param_groups) == 2


def test_a_skip_keeps_an_epochs_writes_and_undoes_the_batchs():
    class Counting(Regression):
        def __init__(self):
            super().__init__()
            self.register_buffer("counts", torch.zeros(2))

        def on_train_epoch_start(self):
            self.counts[0] += 1

        def training_step(self, batch):
            self.counts[1] += 1
            return self.loss(batch)

    assert fit(
        Counting(), ["loss", "none"], GuardCallback(check_loss=True), epochs=3
    ).model.counts.tolist() == [
        3,
        3,
    ]


class Raw(Regression):
    def __init__(self, style):
        super().__init__()
        self.automatic_optimization, self.style = False, style

    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=False)

        def learn():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))

        if self.style == "closure":
            optimizer.step(learn)
        elif self.style == "scaler":
            learn()
            self.trainer.precision_plugin.scaler.step(optimizer)
            self.trainer.precision_plugin.scaler.update()
        else:
            learn()
            optimizer.step()


@pytest.mark.parametrize("style", ["plain", "closure"])
def test_a_raw_optimizer_is_guarded(style):
    guarded = fit(Raw(style), ["none", "input", "none"], callback := GuardCallback())
    assert_same_weights(guarded, fit(Raw(style), ["none", None, "none"]))
    assert (callback.guard.steps, len(callback.guard.incidents)) == (3, 1)
    assert "step" not in vars(guarded.optimizers[0])


def test_a_raw_optimizer_is_left_to_the_modules_own_scaler_with_one_warning():
    with pytest.warns(NumguardWarning, match="raw optimizer under a gradient scaler") as caught:
        guarded = fit(Raw("scaler"), ["none"] * 4, GuardCallback(), scale=256.0)
    assert [each.category for each in caught].count(NumguardWarning) == 1
    assert_same_weights(guarded, fit(Raw("scaler"), ["none"] * 4, scale=256.0))


def test_an_optimizer_that_lightning_does_not_know_is_warned_of_once():
    class Hiding(TakingTurns):
        def configure_optimizers(self):
            known, self.hidden = super().configure_optimizers()
            return known

        def optimizers(self):
            return super().optimizers(), self.hidden

    with pytest.warns(NumguardWarning, match="configure_optimizers left out") as caught:
        guarded = fit(Hiding(), ["none"] * 2, GuardCallback())
    assert [each.category for each in caught].count(NumguardWarning) == 1
    assert_same_weights(guarded, fit(Hiding(), ["none"] * 2))


@pytest.mark.parametrize("poisons", [["input", "none", "none"], ["none", "input", "none"]])
def test_the_closing_pass_of_weight_averaging_loses_only_its_bad_batch(poisons, caplog):
    def run(poisons, *callbacks):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device="cpu")
        return fit(Regression(), poisons, [*callbacks, averaging], epochs=2)

    clean = run([None if each == "input" else each for each in poisons])
    assert_same_weights(run(poisons, GuardCallback(limit=0)), clean)
    assert "in a batch that takes no step, buffers were spoilt" in caplog.text


def test_a_batch_that_the_module_declines_after_its_forward_pass_costs_no_step():
    class Wary(Regression):
        def training_step(self, batch):
            return loss if (loss := self.loss(batch)).isfinite() else None

    guarded = fit(Wary(), ["none", "input", "none", "input"], callback := GuardCallback())
    assert_same_weights(guarded, fit(Wary(), ["none", None, "none"]))
    assert callback.guard.skipped_steps == 0


def test_a_pass_after_the_last_step_is_rolled_back_and_a_meant_infinity_is_not():
    class Closing(Regression):
        def __init__(self, poison):
            super().__init__()
            self.register_buffer("lowest", torch.zeros(()))
            self.closing = poison

        def on_train_end(self):
            if self.closing:
                self.loss((9, self.closing))
            else:
                self.lowest.fill_(torch.inf)

    guarded = fit(Closing("input"), ["none"], GuardCallback())
    assert_identical(
        guarded.model.body.state_dict(), fit(Regression(), ["none"]).model.body.state_dict()
    )
    assert fit(Closing(None), ["none"], GuardCallback()).model.lowest == torch.inf


@pytest.mark.parametrize(
    "options", [{}, {"scale": 256.0, "accumulate_grad_batches": 2}], ids=["momentum", "scaler"]
)
def test_a_declined_batch_steps_where_lightning_does(options):
    class KeepingZeros(Regression):
        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    poisons = ["none", "declined", "none", "none"]
    guarded = fit(KeepingZeros(), poisons, GuardCallback(), **options)
    assert_same_weights(guarded, fit(KeepingZeros(), poisons, **options))
