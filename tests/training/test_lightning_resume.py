"""What Lightning saves and resumes without the callback, it does with it, to the same bits."""

import math

import pytest
import torch

from numguard import OptimizerStateError

pl = pytest.importorskip("lightning.pytorch")
from numguard.lightning import GuardCallback  # noqa: E402
from tests.training.lightning_runs import Regression, fit  # noqa: E402
from tests.training.test_lightning import assert_same_weights  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:lightning"),
]
BATCHES = ["none"] * 2


class OwnLayout(torch.optim.Adam):
    """As Lookahead's."""

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        (inner,) = state.values()
        super().load_state_dict(inner)


class Strict(torch.optim.Adam):
    def load_state_dict(self, state):
        assert list(state) == ["state", "param_groups"]
        super().load_state_dict(state)


class OddState(torch.optim.SGD):
    """It has a well-known key for something else."""

    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            self.state[each].update(exp_avg=torch.zeros(7, 7))
        return super().step(closure)


class BareState(torch.optim.SGD):
    def state_dict(self):
        return {**super().state_dict(), "state": {0: torch.ones(1)}}

    def load_state_dict(self, state):
        super().load_state_dict({**state, "state": {}})


class With(Regression):
    def __init__(self, kind, **options):
        super().__init__(**options)
        self.kind = kind

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.01)


@pytest.mark.parametrize("kind", [OwnLayout, Strict, OddState, BareState])
@pytest.mark.parametrize("saved_with_callback", [True, False])
def test_any_optimizer_resumes(kind, saved_with_callback, tmp_path, caplog):
    path = tmp_path / "last.ckpt"
    fit(With(kind), BATCHES, [GuardCallback()] * saved_with_callback).save_checkpoint(path)
    resumed = fit(With(kind), BATCHES, GuardCallback(), path, epochs=2)
    assert_same_weights(resumed, fit(With(kind), BATCHES, epochs=2))
    assert not [each for each in caplog.records if each.name == "numguard"]


def test_a_layout_of_its_own_in_a_changed_model_is_warned_of(tmp_path, caplog):
    fit(With(OwnLayout), BATCHES, GuardCallback()).save_checkpoint(path := tmp_path / "last.ckpt")
    fit(With(OwnLayout, order=("body", "right", "left")), BATCHES, GuardCallback(), path, epochs=2)
    assert "OwnLayout is resumed by position, unverified" in caplog.text


def test_an_optimizer_from_outside_torch_still_follows_its_parameters(tmp_path):
    fit(With(Strict), BATCHES, GuardCallback()).save_checkpoint(path := tmp_path / "last.ckpt")
    module = With(Strict, order=("body", "right", "left"))
    resumed = fit(module, BATCHES, GuardCallback(), path, epochs=2)
    assert_same_weights(resumed, fit(With(Strict), BATCHES, epochs=2))


class Renamed(Regression):
    """It renames the saved weights itself."""

    def __init__(self, **options):
        super().__init__(**options)
        self._modules = {name.replace("body", "trunk"): x for name, x in self._modules.items()}

    body = property(lambda self: self.trunk)

    def on_load_checkpoint(self, checkpoint):
        weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key.replace("body", "trunk"): weights[key] for key in weights}


def test_renamed_parameters_resume_by_position_unless_others_have_moved(tmp_path, caplog):
    fit(Regression(), BATCHES, GuardCallback()).save_checkpoint(path := tmp_path / "last.ckpt")
    resumed = fit(Renamed(), BATCHES, GuardCallback(), path, epochs=2)
    assert_same_weights(resumed, fit(Renamed(), BATCHES, epochs=2))
    assert "other names now" in caplog.text
    with pytest.raises(OptimizerStateError, match="rename"):
        fit(Renamed(order=("body", "right", "left")), BATCHES, GuardCallback(), path, epochs=2)


def test_a_nan_moment_is_refused(tmp_path):
    trainer = fit(module := Regression(), BATCHES, GuardCallback())
    trainer.optimizers[0].state[module.left.bias]["exp_avg"][0] = math.nan
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(OptimizerStateError, match=r"left\.bias: its saved exp_avg is not finite"):
        fit(Regression(), BATCHES, GuardCallback(), path, epochs=2)


class Scheduled(Regression):
    """The body's optimizer stays as it is, while the heads' groups follow the module's order."""

    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.loss(batch))
        for each in *self.optimizers(), *self.lr_schedulers():
            each.step()

    def configure_optimizers(self):
        rates = {"left": 0.1, "right": 0.001}
        heads = [(x, rates[name]) for name, x in self.named_children() if name in rates]
        groups = [{"params": head.parameters(), "lr": rate} for head, rate in heads]
        optimizers = [torch.optim.Adam(self.body.parameters()), torch.optim.Adam(groups)]
        schedule = torch.optim.lr_scheduler.LambdaLR
        return optimizers, [schedule(each, lambda step: 0.8**step) for each in optimizers[::-1]]


def test_schedulers_follow_their_groups(tmp_path):
    fit(Scheduled(), BATCHES, GuardCallback()).save_checkpoint(path := tmp_path / "last.ckpt")
    module, callback = Scheduled(order=("body", "right", "left")), GuardCallback()
    resumed = fit(module, BATCHES, callback, path, epochs=2)
    assert_same_weights(resumed, fit(Scheduled(), BATCHES, epochs=2))
    assert [len(each.moved) for each in callback.load_reports] == [0, 4]
