"""`GuardCallback` in a real `Trainer`."""

import json
import linecache

import pytest
import torch

from tests.training.runs import assert_identical

transformers = pytest.importorskip("transformers")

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
