"""A checkpoint of a real trainer is called sound only if that trainer resumes from it."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from numguard.checkpoints import check_folder
from tests.checkpoints.samples import NAN, backdate

pytestmark = pytest.mark.filterwarnings("ignore")

# transformers refuses to load an optimizer with an older torch.
resumes_in_transformers = pytest.mark.torch_from(2, 6)

HARMS = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "removed": os.remove,
}


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def harmed(path, harm):
    content, times = path.read_bytes(), path.stat()
    HARMS[harm](path)
    yield
    path.write_bytes(content)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def sound_ones(folder):
    return [each.path for each in check_folder(folder).checkpoints if each.is_sound]


def make_trainer(kind, folder, **options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, attention_dropout=0.5, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    if kind == "sharded":
        whole = model.save_pretrained
        model.save_pretrained = lambda *args, **kwargs: whole(*args, **kwargs, max_shard_size=2000)
    options = {"max_steps": 3, "save_steps": 1, "save_only_model": kind == "only_model"} | options
    arguments = transformers.TrainingArguments(
        folder,
        optim="adafactor" if kind == "adafactor" else "adamw_torch",
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 32
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    if kind == "scaler":  # as fp16=True gives it on a GPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    return trainer


def resumed(kind, checkpoint):
    """All that the rest of the run ends with, or None if it fails."""
    trainer = make_trainer(kind, "again", save_strategy="no")
    try:
        trainer.train(resume_from_checkpoint=checkpoint)
    except Exception:
        return None
    weights = [each.tolist() for each in trainer.model.parameters()]
    scaler = trainer.accelerator.scaler
    return weights, trainer.state.global_step, scaler and scaler.get_scale()


@resumes_in_transformers
@pytest.mark.parametrize(
    "kind",
    [
        "sharded",
        "lora",
        *(
            pytest.param(kind, marks=pytest.mark.exhaustive)
            for kind in ("plain", "only_model", "scaler", "adafactor")
        ),
    ],
)
def test_a_trainers_checkpoint_is_sound_only_if_it_resumes(kind):
    make_trainer(kind, "run").train()
    shutil.rmtree("run/checkpoint-3")
    newest = "run/checkpoint-2"
    expected = resumed(kind, newest)
    assert expected is not None and sound_ones(newest) == [newest]
    refused = set()
    for path in sorted(Path(newest).iterdir()):
        for harm in HARMS:
            with harmed(path, harm):
                choice = check_folder("run").newest_sound
                assert choice in ("run/checkpoint-1", newest)
                # Alone, nothing shows that the run had a scaler.
                is_sound_alone = sound_ones(newest) and path.name != "scaler.pt"
                if choice == newest or is_sound_alone:
                    assert resumed(kind, newest) == expected, (path, harm)
                else:
                    refused.add((path.name, harm))
    assert {("trainer_state.json", harm) for harm in HARMS} <= refused
    assert (("scaler.pt", "removed") in refused) == (kind == "scaler")


@pytest.mark.parametrize("kind", ["only_model", "scaler", "adafactor"])
def test_a_healthy_trainers_run_with_its_final_model(kind, command):
    trainer = make_trainer(kind, "run", max_steps=2)
    trainer.train()
    trainer.save_model("run/final")
    trainer.save_model()
    trainer.save_state()
    report = check_folder("run")
    assert (report.exit_code, report.newest_sound) == (0, "run/checkpoint-2")
    assert {each.status for each in report.checkpoints} == {"clean"}
    assert "run/final: clean, but only weights" in command("run")[1]
    assert resumed(kind, "run/final") is None
    assert check_folder("run/checkpoint-1").newest_sound == "run/checkpoint-1"


def test_runs_with_other_settings_in_one_folder():
    make_trainer("plain", "runs/full", max_steps=3).train()
    make_trainer("lora", "runs/lora", max_steps=1).train()
    report = check_folder("runs")
    assert (report.newest_sound, report.decided_by) == ("runs/lora/checkpoint-1", ["time"])
    make_trainer("only_model", "runs/full", max_steps=4, save_steps=4).train()
    report = check_folder("runs/full")
    assert [each.status for each in report.checkpoints] == ["clean"] * 4
    assert report.newest_sound == "runs/full/checkpoint-3"


def test_each_process_of_a_trainer_leaves_its_generators():
    make_trainer("plain", "run", max_steps=1).train()
    folder = Path("run/checkpoint-1")
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    arguments.distributed_state = nn.Module()  # any object, as the real one is shared state
    arguments.distributed_state.num_processes = 2
    torch.save(arguments, folder / "training_args.bin")
    os.rename(folder / "rng_state.pth", folder / "rng_state_0.pth")
    assert check_folder(folder).checkpoints[0].lacks == ["rng_state_1.pth"]
    shutil.copy(folder / "rng_state_0.pth", folder / "rng_state_1.pth")
    assert sound_ones(folder) == [str(folder)]


def fit(epochs, resume=None, scores=(3.0, 2.0, 2.5, 1.0), **saving):
    """Gives the trainer, with its model."""
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 2)

        def training_step(self, batch):
            self.log("loss", scores[self.current_epoch])
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(saving),
        callbacks=[lightning.callbacks.ModelCheckpoint("run", **saving)] if saving else [],
    )
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(2, 3)), ckpt_path=resume)
    return trainer


def step_of(path):
    return torch.load(path, weights_only=False)["global_step"]


@pytest.mark.parametrize(
    "saving",
    [
        {"filename": "{loss:.2f}", "monitor": "loss", "save_top_k": 2, "save_last": True},
        {"filename": "best", "monitor": "loss", "save_top_k": 3},
        {"save_top_k": -1},
    ],
    ids=["by metric", "versions", "by epoch"],
)
def test_lightning_resumes_from_the_furthest_sound_checkpoint(saving):
    fit(3, **saving)
    expected = fit(4).model.net.weight.tolist()
    steps = {str(path): step_of(path) for path in Path("run").iterdir()}
    backdate(sorted(steps, key=steps.get, reverse=True))  # as a copy may leave them
    assert sorted(sound_ones("run")) == sorted(steps)
    choices = set()
    for path in steps:
        for harm in HARMS:
            with harmed(Path(path), harm):
                assert sorted(sound_ones("run")) == sorted(steps.keys() - {path})
                choice = check_folder("run").newest_sound
                assert steps[choice] == max(steps[each] for each in steps if each != path)
                choices.add(choice)
    for choice in choices:
        assert fit(4, choice).model.net.weight.tolist() == expected


def test_a_version_is_no_step(command):
    trainer = fit(4, filename="{epoch:02d}", save_top_k=-1)
    fit(2).save_checkpoint("run/last-v3.ckpt")
    report = check_folder("run")
    assert [len(each.files) for each in report.checkpoints] == [1] * 5
    assert report.newest_sound == "run/epoch=03.ckpt"
    assert report.decided_by == ["named_step", "stored_step"]
    os.remove("run/epoch=03.ckpt")
    trainer.save_checkpoint("run/last-v1.ckpt")
    assert command("run")[1].splitlines()[-2:] == [
        "the names do not show which is newest; decided by the step stored in the files",
        "newest sound checkpoint: run/last-v1.ckpt",
    ]


def test_lightnings_weights_alone_are_clean_but_not_sound():
    fit(3, save_weights_only=True)
    report = check_folder("run")
    assert (report.exit_code, report.newest_sound) == (0, None)
    assert report.to_json()["checkpoints"][0]["sound"] is False
    with pytest.raises(KeyError, match="only the model"):
        fit(4, report.checkpoints[0].path)
    fit(1, save_top_k=-1)
    assert check_folder("run").newest_sound == "run/epoch=0-step=2.ckpt"


def test_a_metric_that_lightning_recorded_as_infinite_is_no_fault():
    fit(2, scores=(NAN, 1.0), monitor="loss", save_top_k=2)
    assert len(sound_ones("run")) == 2
