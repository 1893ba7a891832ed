"""Which files are one save, whether it is whole, and which save is the newest."""

import json
import os
from pathlib import Path

import pytest
import torch

from numguard.checkpoints import check_folder
from tests.checkpoints.samples import backdate, spoiled

NO_STATE = {"state": {}, "param_groups": []}


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(save):
    """Writes the names in turn. A dict gives each something more to hold."""

    def write(names):
        names = names if isinstance(names, dict) else {name: {} for name in names.split()}
        for name, more in names.items():
            content = NO_STATE if "optim" in name else {"w": torch.ones(2)}
            path = save(content | more, f"run/{name}")
            if name.endswith(".json"):
                path.write_text('{"step": 1}')
        backdate(f"run/{name}" for name in names)
        return check_folder("run")

    return write


def lacks(report):
    return {each.path[4:]: each.lacks for each in report.checkpoints if each.lacks}


@pytest.mark.parametrize(
    "names",
    [
        "step_1k.pt step_500.pt",
        "step_1.5M.pt step_900k.pt",
        "iter_10,000.pt iter_9,000.pt",
        "1000_steps.pt 900_steps.pt",
        "ep10_acc91.pt ep9_acc93.pt",
        "step=3-epoch=2.ckpt step=90-epoch=1.ckpt",
        "best_epoch10_0.31.pt epoch9.pt",
        "epoch=10-dice=0.2.ckpt epoch=9-dice=0.7-v1.ckpt",
        "net-epoch=10-kappa=0.2.ckpt net-epoch=9-kappa=0.7.ckpt",
    ],
)
def test_a_step_in_the_names_decides(write, command, names):
    report = write(names)
    assert (report.newest_sound, report.decided_by) == (f"run/{names.split()[0]}", ["named_step"])
    assert "decided" not in command("run")[1]


@pytest.mark.parametrize(
    "names",
    [
        "loss=1.6370.ckpt loss=1.0273.ckpt",
        "ckpt_0.93.pt ckpt_0.91.pt",
        "best_93.pt best_91.pt",
        "resnet50_pretrained.pth checkpoint_10.pth",
        "resnet50_pretrained.pth checkpoint_50.pth",
        "resnet101.pt resnet50.pt",
        "seed_42.pt seed_7.pt",
        "pretrain_epoch100.pt finetune_epoch5.pt",
        "pretrain_epoch5.pt finetune_epoch5.pt",
        "seed1_epoch9.pt seed2_epoch3.pt",
        "lr0.1_epoch9.pt lr0.01_epoch3.pt",
        "2024-03-02_epoch9.pt 2024-03-05_epoch3.pt",
        "step_500.pt epoch_3.pt",
        "epoch=3.ckpt last-v3.ckpt",
        "last-v2.ckpt last-v1.ckpt",
        "warm.pt cold.pt",
        "lego_iter30/best_iter9.pt lego_iter30/last.pt",
    ],
)
def test_other_numbers_are_no_steps(write, command, names):
    report = write(names)
    assert (report.newest_sound, report.decided_by) == (f"run/{names.split()[1]}", ["time"])
    assert [each.status for each in report.checkpoints] == ["clean"] * 2
    assert command("run")[1].splitlines()[-2].endswith("decided by the time of writing")
    assert json.loads(command("run", "--json")[1])["folders"][0]["decided_by"] == ["time"]


@pytest.mark.parametrize("names", ["model_200.pt model_90.pt", "splats_010.pt splats_009.pt"])
def test_a_bare_number_counts_saves_unless_the_files_say_otherwise(write, names):
    high, low = names.split()
    report = write(names)
    assert (report.newest_sound, report.decided_by) == (f"run/{high}", ["named_number"])
    report = write({low: {"step": 8}, high: {"step": 7}})
    assert (report.newest_sound, report.decided_by) == (f"run/{low}", ["stored_step"])


@pytest.mark.parametrize("stored", [int, torch.tensor])
@pytest.mark.parametrize(
    "names",
    [
        "last.pt epoch3.pt",
        "last.pt mnist_epoch3.pt",
        "checkpoint.pt best.pt",
        "loss=0.9.pt loss=0.1.pt",
        "warm.pt cold.pt",
    ],
)
def test_the_stored_step_comes_before_the_time(write, names, stored):
    first, second = names.split()
    report = write({first: {"epoch": stored(4), "step": 1}, second: {"epoch": 3, "step": 9}})
    assert (report.newest_sound, report.decided_by) == (f"run/{first}", ["stored_step"])


@pytest.mark.parametrize(
    "names",
    [
        "pretrain_epoch90.pt finetune_epoch5.pt",
        "pretrain_last.pt finetune_last.pt",
        "resnet50_pretrained.pt checkpoint_5.pt",
        "resnet50_pretrained.pt last.pt",
        "first/last.pt second/last.pt",
    ],
)
def test_the_steps_of_two_runs_are_not_compared(write, names):
    first, second = names.split()
    assert write({first: {"epoch": 90}, second: {"epoch": 5}}).newest_sound == f"run/{second}"


def test_a_third_checkpoint_does_not_let_time_overrule_a_step(write):
    assert write("b_epoch2.pt a_epoch1.pt b_epoch1.pt").newest_sound == "run/a_epoch1.pt"


def test_equal_times_are_admitted(write, command):
    write("best.pt last.pt")
    os.utime("run/last.pt", (1e9, 1e9))
    assert check_folder("run").decided_by == ["name_order"]
    assert "the order of the names" in command("run")[1]


def test_weights_alone_give_way_to_a_save_with_optimizer_state(write, command):
    report = write({"epoch9.pt": {"optimizer": NO_STATE}, "final.pt": {}})
    assert (report.newest_sound, report.decided_by) == ("run/epoch9.pt", ["optimizer_state"])
    assert "newer weights were passed over" in command("run")[1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("model_100.pt optim_100.pt model_200.pt", {"model_200.pt": ["optim_200.pt"]}),
        ("D_009.pth G_009.pth G_010.pth", {"G_010.pth": ["D_010.pth"]}),
        ("5_G_A.pth 5_G_B.pth 10_G_A.pth", {"10_G_A.pth": ["10_G_B.pth"]}),
        ("model_2.pt model_1.pt optim_7.pt", {"optim_7.pt": ["model_7.pt"]}),
        ("sky_1.pt sky_optim_1.pt sky_2.pt", {"sky_2.pt": ["sky_optim_2.pt"]}),
        ("ep1_step5.pt optim_ep1.pt ep2_step10.pt", {"ep2_step10.pt": ["optim_ep2.pt"]}),
        ("step_1/model.pt step_2/model.pt step_1/ema.pt", {"step_2": ["ema.pt"]}),
        (
            "step_1/model.pt step_1/optimizer.pt step_2/model.pt step_3/model.pt",
            {"step_2": ["optimizer.pt"], "step_3": ["optimizer.pt"]},
        ),
        (
            "step_1/unet/model.pt step_1/vae/model.pt step_2/unet/model.pt",
            {"step_2": ["vae/model.pt"]},
        ),
        ("step_1/model.pt step_1/scheduler.pt last/model.pt", {"last": ["scheduler.pt"]}),
        (
            "checkpoint-1/model.pt checkpoint-1/scaler.pt tmp-checkpoint-2/model.pt",
            {"tmp-checkpoint-2": ["scaler.pt"]},
        ),
        (
            "step_1/rank0.pt step_1/rank1.pt step_2/rank0.pt",
            {"step_2": ["1 of the 2 files rank*.pt"]},
        ),
    ],
    ids=range(12),
)
def test_a_sibling_shows_what_a_save_lacks(write, names, expected):
    report = write(names)
    assert lacks(report) == expected and report.exit_code == 0
    assert f"run/{names}".startswith(report.newest_sound)


def test_state_is_missed_in_an_earlier_save_too(write):
    report = write("step_1/model.pt step_2/model.pt step_2/optimizer.pt")
    assert lacks(report) == {"step_1": ["optimizer.pt"]}


@pytest.mark.parametrize(
    "names",
    [
        "step_1/model.pt step_2/model.pt step_1/quantized.pt",
        "step_1/model.pt step_1/predictions.pt step_1/eval.json step_2/model.pt",
        "step_1/pytorch_model.bin step_2/model.safetensors",
        "step_1/model.pt step_1/rng_state_0.pth step_1/rng_state_1.pth "
        "step_2/model.pt step_2/rng_state.pth",
        "model_1.pt optim_1.pt best_model_1.pt model_2.pt optim_2.pt",
        "pretrain_epoch1.pt pretrain_epoch2.pt finetune_epoch1.pt",
        "model_1.pt model_2.pt optimizer.pt",
        "lora_rank8.pt lora_rank16.pt",
        "rank0.pt rank8.pt rank16.pt",
        "actor_1.pt critic1_1.pt critic2_1.pt actor_2.pt critic1_2.pt critic2_2.pt",
        "step_1/fox.pt step_2/owl.pt",
    ],
    ids=range(11),
)
def test_whole_saves_that_differ_lack_nothing(write, names):
    report = write(names)
    assert (lacks(report), report.exit_code) == ({}, 0)


def test_fewer_ranks_with_as_many_weights_lack_nothing(write):
    half, whole = {"w": torch.ones(5000)}, {"w": torch.ones(10_000)}
    report = write({"step_1/rank0.pt": half, "step_1/rank1.pt": half, "step_2/rank0.pt": whole})
    assert report.newest_sound == "run/step_2"


def test_files_of_unknown_names_are_parts_if_they_hold_other_weights(write):
    sky = {"sky.weight": torch.ones(1)}
    report = write({"field_step1.pt": {}, "sky_step1.pt": sky, "sky_step2.pt": sky})
    assert lacks(report) == {"sky_step2.pt": ["field_step2.pt"]}


@pytest.mark.parametrize("twin", ["last.ckpt.tmp", "last-v1.ckpt", "last (1).ckpt"])
def test_a_broken_twin_does_not_spoil_a_checkpoint(write, twin):
    write({"last.ckpt": {}, twin: {"w": spoiled()}})
    assert check_folder("run").newest_sound == "run/last.ckpt"


def test_the_numbered_models_of_accelerate_are_one_save(write):
    names = "model.safetensors model_1.safetensors random_states_0.pkl custom_checkpoint_0.pkl"
    for folder in "state", "checkpoint_7":
        write(" ".join(f"{folder}/{name}" for name in names.split()))
    assert [len(each.files) for each in check_folder("run").checkpoints] == [4, 4]
    for content in b"", b"PK", bytes(900):
        Path("run/state/random_states_0.pkl").write_bytes(content)
        assert check_folder("run/state").exit_code == 2


@pytest.mark.parametrize(
    ("pattern", "content", "present"),
    [
        (
            "zero_pp_rank_{}_mp_rank_00.pt",
            {"optimizer_state_dict": {"partition_count": [4]}},
            "012",
        ),
        ("zero_pp_rank_{}_mp_rank_00.pt", {"optimizer_state_dict": {"partition_count": 4}}, "123"),
        ("mp_rank_0{}_model_states.pt", {"mp_world_size": 4}, "012"),
        ("model_world_size_4_rank_{}.pt", {}, "02"),
        ("consolidated.0{}.pth", {}, "013"),
    ],
    ids=range(5),
)
def test_a_missing_rank_shows_in_a_lone_save(write, pattern, content, present):
    report = write({pattern.format(rank): content for rank in present})
    assert (
        report.files[-1].error == f"a rank is missing: only {', '.join(present)} of 4 can be found"
    )
    assert write({pattern.format(rank): content for rank in "0123"}).exit_code == 0


@pytest.mark.parametrize("name", ["trainer_state.json", "config.json", "progress.json"])
@pytest.mark.parametrize("content", [b"", b'{"step": ', bytes(9), b"\xff"])
def test_settings_that_do_not_parse(write, name, content):
    write(f"step_1/pytorch_model.bin step_1/{name} step_2/pytorch_model.bin step_2/{name}")
    Path("run/step_2", name).write_bytes(content)
    report = check_folder("run")
    assert (report.exit_code, report.newest_sound) == (2, "run/step_1")
    (broken,) = [each for each in report.files if each.status == "unreadable"]
    assert broken.path.endswith(name) and "not valid JSON" in broken.error


def test_files_that_never_were_json_are_no_error(write):
    write("step_1/model.pt step_2/model.pt")
    for step in 1, 2:
        Path(f"run/step_{step}/log.json").write_text('{"loss": 1}\n' * step)
        Path(f"run/step_{step}/config.json").write_text("// with comments\n{}")
    assert check_folder("run").exit_code == 0
