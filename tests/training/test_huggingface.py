"""`GuardCallback` in a real `Trainer`."""

import json
import linecache
import warnings

import pytest
import torch

from numguard import NumguardWarning
from tests.training.runs import assert_identical

transformers = pytest.importorskip("transformers")

import accelerate  # noqa: E402

from numguard.huggingface import GuardCallback  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:.*optimizer.step")


class Scaled(transformers.GPT2LMHeadModel):
    glitches = 0

    def forward(self, input_ids, labels, depth):
        loss = super().forward(input_ids=input_ids, labels=labels).loss
        if self.glitches and (depth == 2).any():
            self.glitches, depth = self.glitches - 1, depth * 0
        return {"loss": loss / depth.min().clamp(max=1)}  # origin


class Logs(transformers.TrainerCallback):
    """In the place of TensorBoard's."""

    def __init__(self):
        self.seen = []

    def on_log(self, args, state, control, logs, **_):
        self.seen.append(dict(logs))


def train(folder, depths, *callbacks, glitches=0, resume=None, scaler=None, kind=None, **options):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = Scaled(config)
    model.glitches = glitches
    tokens = torch.randint(20, (len(depths), 8))
    samples = [
        {"input_ids": each, "labels": each, "depth": depth}
        for each, depth in zip(tokens, depths, strict=True)
    ]
    settings = {"save_strategy": "no", "num_train_epochs": 1, "logging_steps": 1, **options}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to=[], disable_tqdm=True, learning_rate=0.01,
        per_device_train_batch_size=1, **settings,
    )  # fmt: skip
    trainer = (kind or transformers.Trainer)(
        model, arguments, train_dataset=samples, callbacks=[*callbacks]
    )
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(samples)
    if scaler is not None:  # Accelerate makes one only on a GPU
        trainer.accelerator.scaler = scaler
        trainer.accelerator.unscale_gradients = lambda *_: scaler.unscale_(
            trainer.optimizer.optimizer
        )
    trainer.train(resume)
    return trainer


def state(trainer):
    return trainer.model.state_dict(), trainer.optimizer.state_dict(), torch.rand(2)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("glitches", [0, 1])
def test_a_healthy_run_is_unchanged_and_a_transient_fault_costs_its_step(
    tmp_path, accumulation, glitches, scaled
):
    def run(*callbacks, **more):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2) if scaled else None
        options = {"gradient_accumulation_steps": accumulation, "max_grad_norm": 0.1, **more}
        trainer = train(
            tmp_path, [1.0] * 4 + [2.0] + [1.0] * 5, *callbacks, scaler=scaler, **options
        )
        return state(trainer), scaler and scaler.state_dict()

    expected = run(GuardCallback(limit=0), glitches=1) if glitches else run()
    assert_identical(run(callback := GuardCallback(), glitches=glitches), expected)
    assert [each.reproduced for each in callback.guard.incidents] == [False] * glitches
    assert callback.guard.skipped_steps == glitches


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_poisoned_run_survives_names_its_line_and_logs(tmp_path, accumulation):
    depths, logs = [1.0] * 4 + [0.0] + [1.0] * 3, Logs()
    callback = GuardCallback(dump=tmp_path / "incidents")
    trainer = train(tmp_path, depths, logs, callback, gradient_accumulation_steps=accumulation)
    (incident,) = callback.guard.incidents
    assert linecache.getline(incident.origin.filename, incident.origin.lineno).endswith("origin\n")
    assert incident.step == 4 // accumulation + 1 and incident.path.is_file()
    assert all(each.isfinite().all() for each in trainer.model.parameters())
    assert trainer.state.global_step == callback.guard.steps == 8 // accumulation
    assert logs.seen[-1]["numguard/skipped_steps"] == 1
    assert trainer.state.log_history[0]["numguard/skipped_steps"] == 0
    assert not {"training_step", "log"} & vars(trainer).keys()
    watched = state(trainer)
    options = {"gradient_accumulation_steps": accumulation}
    assert_identical(watched, state(train(tmp_path, depths, GuardCallback(limit=0), **options)))


class Rollouts(transformers.Trainer):
    """As in TRL's trainers, a step's real batch comes from a buffer that the trainer fills."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.drawn = 0

    def _prepare_inputs(self, inputs):
        return {**inputs, "depth": torch.tensor([float(self.drawn != 2)])}

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.drawn += 1
        return loss


def test_a_trainer_that_draws_its_own_batches_is_replayed_on_the_same_ones(tmp_path):
    watched = train(tmp_path, [1.0] * 5, callback := GuardCallback(), kind=Rollouts)
    assert watched.drawn == 5 and callback.guard.incidents[0].origin.op == "div"
    found = state(watched)
    assert_identical(
        found, state(train(tmp_path, [1.0] * 5, GuardCallback(limit=0), kind=Rollouts))
    )


@pytest.mark.parametrize("rebuilt", [False, True])
@pytest.mark.torch_from(2, 6)
def test_the_guard_is_resumed_with_the_checkpoint(tmp_path, rebuilt):
    def make():
        return GuardCallback(spikes=6.0, ignore={"bias"})

    depths, options = [1.0, 0.0] + [1.0] * 4, {"save_strategy": "steps", "save_steps": 3}
    train(tmp_path, depths, whole := make(), **options)
    saved = json.loads((tmp_path / "checkpoint-3" / "trainer_state.json").read_text())
    assert saved["stateful_callbacks"]["GuardCallback"]["guard"]["skipped_steps"] == 1
    options["restore_callback_states_from_checkpoint"] = rebuilt
    trainer = train(tmp_path, depths, make(), resume=str(tmp_path / "checkpoint-3"), **options)
    assert trainer.pop_callback(GuardCallback).guard.state_dict() == whole.guard.state_dict()


@pytest.mark.torch_from(2, 6)
def test_a_checkpoint_that_was_saved_without_it_resumes(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    train(tmp_path, [1.0] * 4, **options)
    train(
        tmp_path,
        [1.0] * 4,
        late := GuardCallback(),
        resume=str(tmp_path / "checkpoint-2"),
        **options,
    )
    assert late.guard.steps == 2


@pytest.mark.parametrize(("name", "message"), [("scaler", "fp16=True"), ("spike", "called spike")])
def test_a_wrong_option_is_refused_at_once(name, message):
    with pytest.raises(TypeError, match=message):
        GuardCallback(**{name: 1})


class Spoiling(transformers.Trainer):
    """At a depth of 3 the loss is far off but finite, and the gradients are NaN."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = model(**inputs)["loss"]
        return loss + 100 + (loss * 0).sqrt() if inputs["depth"] == 3 else loss


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("depth", [0.0, 3.0])
def test_a_skipped_step_is_left_out_of_the_logged_loss_and_norm(tmp_path, accumulation, depth):
    def history(every):
        depths = [1.0] * 6 * accumulation
        depths[4 * accumulation - 1] = depth
        options = {"gradient_accumulation_steps": accumulation, "logging_nan_inf_filter": False}
        trainer = train(
            tmp_path, depths, GuardCallback(), kind=Spoiling, logging_steps=every, **options
        )
        return trainer.state.log_history

    *single, end = history(1)
    losses = {each["step"]: each["loss"] for each in single}
    assert list(losses) == [1, 2, 3, 5, 6] and max(losses.values()) < 10
    assert end["train_loss"] == pytest.approx(sum(losses.values()) / 5, abs=1e-3)
    first, second, third, _ = history(2)
    assert "grad_norm" in first and "grad_norm" not in second
    assert second["loss"] == pytest.approx(losses[3], abs=1e-3)
    assert third["loss"] == pytest.approx((losses[5] + losses[6]) / 2, abs=1e-3)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_healthy_run_logs_the_same_with_its_scalers_overflows(tmp_path, optim):
    def history(*callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=3e38, backoff_factor=1e-3)
        trainer = train(tmp_path, [0.01] * 4, *callbacks, scaler=scaler, optim=optim)
        keys = "loss", "grad_norm", "learning_rate", "train_loss"
        return [[str(each.get(key)) for key in keys] for each in trainer.state.log_history]

    assert history(callback := GuardCallback()) == history()
    assert callback.guard.skipped_steps


class InBackward(transformers.Trainer):
    """As `optim="galore_adamw_layerwise"` sets things up."""

    def create_optimizer(self, *_, **__):
        optimizers = {each: torch.optim.Adam([each]) for each in self.model.parameters()}

        def step(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for each in optimizers:
            each.register_post_accumulate_grad_hook(step)
        self.optimizer = transformers.trainer_pt_utils.LayerWiseDummyOptimizer(optimizers)
        return self.optimizer


@pytest.mark.filterwarnings("error::numguard.NumguardWarning")
def test_optimizers_that_step_inside_backward_are_guarded(tmp_path):
    # transformers 4 gives its stand-in scheduler an optimizer that nothing steps.
    warnings.filterwarnings("ignore", ".*optimizer.step")

    def weights(depths, *callbacks):
        options = {"kind": InBackward, "lr_scheduler_type": "constant"}
        return train(tmp_path, depths, *callbacks, **options).model.state_dict()

    assert_identical(weights([1.0, 1.0], GuardCallback()), healthy := weights([1.0, 1.0]))
    assert_identical(weights([1.0, 1.0, 0.0], callback := GuardCallback()), healthy)
    (incident,) = callback.guard.incidents
    assert linecache.getline(incident.origin.filename, incident.origin.lineno).endswith("origin\n")
    after = weights([1.0, 1.0, 0.0, 1.0], callback)
    assert (callback.guard.steps, callback.guard.skipped_steps) == (4, 1)
    assert not torch.equal(after["lm_head.weight"], healthy["lm_head.weight"])


@pytest.mark.parametrize("name", ["Lomo", "DEEPSPEED"])
def test_what_cannot_be_guarded_runs_as_it_would_with_one_warning(tmp_path, monkeypatch, name):
    class Lomo(torch.optim.SGD):
        fused_backward = None

    class OwnWay(transformers.Trainer):
        def create_optimizer(self, *_, **__):
            self.optimizer = (Lomo if name == "Lomo" else torch.optim.SGD)(self.model.parameters())
            return self.optimizer

    class Pretending(GuardCallback):
        def on_train_begin(self, *args, **kwargs):
            with monkeypatch.context() as patch:
                if name == "DEEPSPEED":
                    kind = accelerate.DistributedType.DEEPSPEED
                    patch.setattr(accelerate.Accelerator, "distributed_type", kind)
                super().on_train_begin(*args, **kwargs)

    options = {"kind": OwnWay, "save_strategy": "epoch"}
    with pytest.warns(NumguardWarning, match=f"{name} steps in its own way") as caught:
        guarded = state(train(tmp_path, [1.0] * 2, Pretending(), **options))
    assert [each.category for each in caught].count(NumguardWarning) == 1
    assert_identical(guarded, state(train(tmp_path, [1.0] * 2, **options)))
