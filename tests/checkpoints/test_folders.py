"""A folder is judged as a whole, and exit code 0 means that its weights were read."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import numguard
from numguard.checkpoints import check_file, check_folder
from tests.checkpoints.samples import network, save_safetensors, spoiled, stepped

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
SHARDS = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def errors(folder):
    report = check_folder(folder)
    found = {each.path: each.error for each in report.files if each.status == "unreadable"}
    assert (report.exit_code == 2) == bool(found)
    return found


@pytest.fixture
def sharded():
    os.mkdir("m")
    for number, shard in enumerate(SHARDS):
        save_safetensors({f"w{number}": torch.ones(2)}, f"m/{shard}")
    weight_map = {f"w{number}": shard for number, shard in enumerate(SHARDS)}
    index = Path("m/model.safetensors.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert errors("m") == {}
    return index


def trainer_checkpoint(folder, model=None, optimized=None):
    model = model or network()
    os.makedirs(folder)
    save_safetensors(model.state_dict(), f"{folder}/model.safetensors")
    optimizer = stepped(torch.optim.Adam((optimized or model).parameters()))
    torch.save(optimizer.state_dict(), f"{folder}/optimizer.pt")
    torch.save({"cpu": torch.get_rng_state()}, f"{folder}/rng_state.pth")
    Path(folder, "trainer_state.json").write_text("{}")


def test_a_missing_shard_is_named_with_or_without_an_index(sharded):
    os.remove(f"m/{SHARDS[1]}")
    assert errors("m") == {str(sharded): f"1 of its 3 shards is missing: {SHARDS[1]}"}
    sharded.unlink()
    assert errors("m") == {
        "m/model-*-of-00003.safetensors": "a shard is missing: only 00001, 00003 of 3 can be found"
    }


def test_a_shard_of_another_save(sharded):
    save_safetensors({"other": torch.ones(2)}, f"m/{SHARDS[2]}")
    assert errors("m") == {str(sharded): f"{SHARDS[2]} lacks w2, which this index says it holds"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor(sharded, encoding):
    text = json.dumps(json.loads(sharded.read_text()), indent=2).replace("\n", "\r\n")
    sharded.write_bytes(text.encode(encoding))
    assert errors("m") == {}


@pytest.mark.parametrize(
    "content",
    [b"", LFS, b"[]", b'{"weight_map": {}}', b'{"weight_map": {"w": 1}}', b"[" * 10**5],
    ids=range(6),
)
def test_a_broken_index(sharded, content):
    sharded.write_bytes(content)
    assert errors("m")[str(sharded)].startswith("not a shard index: ")


def test_an_index_does_not_lead_out_of_its_folder(sharded):
    shutil.move(f"m/{SHARDS[0]}", "outside.safetensors")
    sharded.write_text(sharded.read_text().replace(SHARDS[0], "../outside.safetensors"))
    assert "missing: ../outside.safetensors" in errors("m")[str(sharded)]


def test_the_index_of_a_format_that_was_not_downloaded_is_named_but_no_error(sharded, command):
    other = Path("m/pytorch_model.bin.index.json")
    other.write_text(sharded.read_text().replace(".safetensors", ".bin"))
    code, out, _ = command("m")
    assert code == 0 and f"{other}: skipped: 3 of its 3 shards are missing" in out
    for shard in SHARDS:
        os.remove(f"m/{shard}")
    assert len(errors("m")) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("pytorch_model.bin", b"", "empty"),
        ("pytorch_model.bin", LFS, "git lfs pull"),
        ("adapter_model.bin", bytes(100), "starts with"),
        ("last.pt.gz", gzip.compress(b"0", mtime=0), "gzip"),
        ("last.pth.tar.bz2", bz2.compress(b"0"), "bzip2"),
        ("model.safetensors.xz", lzma.compress(b"0"), "xz"),
        ("model.ckpt.zst", b"\x28\xb5\x2f\xfd0", "Zstandard"),
        ("checkpoint-500.tar.gz", gzip.compress(b"0", mtime=0), "gzip"),
        ("model_best", b"", "empty"),
        ("weights.pkl", LFS, "git lfs pull"),
        ("point_cloud.ply", LFS, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoints_name_is_never_passed_over(save, name, content, cause):
    save(torch.ones(1), "run/good.pt")
    Path("run", name).write_bytes(content)
    assert cause in errors("run")[f"run/{name}"]


def test_what_lies_beside_checkpoints_is_no_error(save, command):
    save(torch.ones(1), "run/good.pt")
    others = {"points3D.bin": bytes(9), "train.log": b"", "log.txt.gz": gzip.compress(b"0")}
    others |= {"._good.pt": b"\0\5\26\7", "checkpoint": b"path: x", "model.onnx": b"\x08\x07"}
    for name, content in others.items():
        Path("run", name).write_bytes(content)
    code, out, _ = command("run")
    assert code == 0 and "run/model.onnx: skipped: numguard does not read this format" in out


def test_a_checkpoint_without_its_weights():
    for step in (1, 2):
        trainer_checkpoint(f"run/checkpoint-{step}")
    Path("run/trainer_state.json").write_text("{}")
    assert errors("run") == {}
    os.remove("run/checkpoint-2/model.safetensors")
    expected = {"run/checkpoint-2": "it has optimizer.pt, but no weights that numguard reads"}
    assert errors("run") == errors("run/checkpoint-2") == errors("run/checkpoint-2/") == expected


def test_a_pipeline_with_one_part_missing(save):
    save({"w": torch.ones(1)}, "pipe/vae/diffusion_pytorch_model.bin")
    for part, config in {"unet": {"_class_name": "UNet"}, "pooling": {"size": 3}}.items():
        os.mkdir(f"pipe/{part}")
        Path("pipe", part, "config.json").write_text(json.dumps(config))
    assert list(errors("pipe")) == ["pipe/unet"]


def test_a_folder_of_settings_alone(save):
    save({"lr": 0.1}, "run/args.pt")
    assert errors("run") == {"run": "there are no weights in this folder"}


def test_tensors_without_values_are_not_clean(save, command):
    path = save({"w": torch.ones(2), "offloaded": torch.ones(2, device="meta")})
    code, out, _ = command(path)
    assert code == 2 and "incomplete: 1 tensor could not be read" in out
    assert command(path, "--ignore", "offloaded")[0] == 0


def test_optimizer_state_is_compared_with_the_weights_beside_it():
    trainer_checkpoint("good")
    trainer_checkpoint("bad", network(4), optimized=network(5))
    (notes,) = [each.notes for each in check_folder("good").files if "optimizer" in each.path]
    assert [note.message for note in notes] == [
        "the shapes fit, but without names the order cannot be verified"
    ]
    report = check_folder("bad")
    faults = [fault for each in report.files for fault in each.faults]
    assert report.exit_code == 1 and "(5, 3), and no weight is left" in faults[0].message
    assert check_folder("bad", ignore="(root)").exit_code == 0
    assert check_file("bad/optimizer.pt").status == "clean"


def test_named_state_is_compared_by_name_across_shards(save):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 3))
    state = numguard.optimizer_state_dict(model, stepped(torch.optim.Adam(model.parameters())))
    save(state, "m/optimizer.pt")
    weights = list(model.state_dict().items())
    save(dict(weights[:2]), "m/pytorch_model-00001-of-00002.bin")
    save(dict(weights[2:]), "m/pytorch_model-00002-of-00002.bin")
    assert [(each.faults, each.notes) for each in check_folder("m").files] == [([], [])] * 3
    state["state"][0], state["state"][2] = state["state"][2], state["state"][0]
    save(state, "m/optimizer.pt")
    assert len(check_folder("m").files[0].faults) == 2


def test_each_optimizer_is_compared_with_the_weights_of_its_own_step(save):
    for step, width in (100, 4), (200, 5):
        model = network(width)
        save(model.state_dict(), f"run/model_{step}.pt")
        save(stepped(torch.optim.Adam(model.parameters())).state_dict(), f"run/optim_{step}.pt")
    assert check_folder("run").newest_sound == "run/model_200.pt"
    shutil.copy("run/optim_100.pt", "run/optim_200.pt")
    assert check_folder("run").newest_sound == "run/model_100.pt"


def test_a_run_gets_a_short_summary_and_a_verdict(command):
    for step in (500, 1000, 1500, 2000):
        model = network()
        if step >= 1500:
            nn.utils.vector_to_parameters(torch.full((99,), torch.nan), model.parameters())
        trainer_checkpoint(f"run/checkpoint-{step}", model)
    os.symlink("checkpoint-1000", "run/best")
    save_safetensors(network().state_dict(), "run/model.safetensors")
    code, out, _ = command("run")
    fault = "  model.safetensors: 0.bias   float32 (4,)   4 NaN, first at [0]; and 5 more"
    assert code == 1
    assert [line.partition(" (3 files")[0] for line in out.splitlines()[1:]] == [
        "run/checkpoint-500: clean",
        "run/checkpoint-1000: clean",
        "run/checkpoint-1500: 6 faults",
        fault,
        "run/checkpoint-2000: 6 faults",
        fault,
        "13 files: 11 clean, 2 with faults; 4 skipped as not checkpoints",
        "newest sound checkpoint: run/checkpoint-1000",
    ]
    assert command("run", "--all")[1].count("  fault  ") == 12
    (folder,) = json.loads(command("run", "--json")[1])["folders"]
    assert folder["newest_sound"] == "run/checkpoint-1000"
    assert [each["status"] for each in folder["checkpoints"]] == ["clean"] * 3 + ["faults"] * 2


def test_a_save_that_was_cut_short_is_not_the_newest_sound_one(command):
    for step in (9, 10):
        trainer_checkpoint(f"run/checkpoint-{step}")
    os.remove("run/checkpoint-10/trainer_state.json")
    out = command("run")[1]
    assert "run/checkpoint-10: unfinished: it lacks trainer_state.json" in out
    assert out.endswith("newest sound checkpoint: run/checkpoint-9\n")


@pytest.mark.parametrize(
    "oldest_first",
    [
        ["resnet50_epoch9.pt", "resnet50_epoch10.pt"],
        ["v/loss=0.9-epoch=2-step=30.ckpt", "v/loss=0.1-epoch=10-step=110.ckpt"],
        ["81234/epoch9.pt", "81234/epoch10.pt"],
        ["ckpts/900/model.pt", "ckpts/1000/model.pt"],
        ["lego_iter30/checkpoint-9/model.pt", "lego_iter30/checkpoint-10/model.pt"],
        ["090000.tar", "100000.tar"],
        ["step_9/global_step9/mp_rank_00_model.pt", "step_10/global_step10/mp_rank_00_model.pt"],
    ],
    ids=lambda names: names[0],
)
def test_numbers_decide_which_is_newest_whatever_the_times(save, oldest_first):
    for age, name in enumerate(oldest_first):
        os.utime(save({"w": torch.ones(1)}, f"run/{name}"), (1000 - age, 1000 - age))
    np.save("run/depth_99999.npy", np.ones(1))
    assert f"run/{oldest_first[-1]}".startswith(check_folder("run").newest_sound)
    save({"w": spoiled()}, f"run/{oldest_first[-1]}")
    newest = check_folder("run").newest_sound
    assert f"run/{oldest_first[0]}".startswith(newest) and newest != "run"


def test_without_numbers_the_time_of_writing_decides(save, command):
    for time, name in enumerate(["epoch3.pt", "best.pt", "last.pt"]):
        os.utime(save(torch.ones(1), f"run/{name}"), (time, time))
    assert check_folder("run").newest_sound == "run/last.pt"
    for name in os.listdir("run"):
        save(spoiled(), f"run/{name}")
    assert command("run")[1].endswith("no sound checkpoint in run\n")


def test_memory_does_not_grow_with_the_folder():
    """Sparse files, so that 2 GB take no disk."""
    os.mkdir("m")
    size = 1 << 29
    for number in range(4):
        entry = {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}
        header = json.dumps({f"w{number}": entry}).encode().ljust(120)
        path = Path(f"m/model-{number + 1}-of-4.safetensors")
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, 128 + size)
    code = """
import re
from numguard.checkpoints import check_folder
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
print(sum(each.bytes_scanned for each in check_folder("m").files), peak() - before)"""
    scanned, kilobytes = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert scanned == 4 * size and kilobytes < 150_000


@pytest.mark.parametrize("kind", ["tied", "experts", "lora"])
def test_real_trainer_runs(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 30, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if kind == "experts":
        config = transformers.MixtralConfig(num_local_experts=3, **sizes)
    else:
        config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if kind == "lora":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    arguments = transformers.TrainingArguments(
        "run", max_steps=2, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    report = check_folder("run")
    assert (report.exit_code, report.newest_sound) == (0, "run/checkpoint-2")
    notes = [note.message for each in report.files for note in each.notes]
    assert sum(note.startswith("the shapes fit") for note in notes) == 2
