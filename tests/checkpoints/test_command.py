import functools
import io
import itertools
import json
import os
import sys

import numpy as np
import pytest
import torch

from numguard.checkpoints.text import Progress
from numguard.cli import check as check_command
from tests.checkpoints.samples import INF, NAN, spoiled


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def statuses(out):
    return {entry["path"]: entry["status"] for entry in json.loads(out)["files"]}


def test_the_text_report(save, command):
    mask = torch.tensor([0, -INF])
    save({"fc.weight": spoiled(), "loss": NAN, "mask": mask}, "bad.pt")
    save(torch.ones(500), "good.pt")
    assert command("bad.pt", "absent.pt", "good.pt") == (
        2,
        "bad.pt: 2 faults (torch-zip, 2 tensors, 56 B scanned)\n"
        "  fault  fc.weight   float32 (3, 4)   1 NaN, first at [1, 2]\n"
        "  fault  loss        float            1 NaN\n"
        "  note   mask   float32 (2,)   a mask: only 0 and -inf\n"
        "good.pt: clean (torch-zip, 1 tensor, 2 kB scanned)\n"
        "3 files: 1 clean, 1 with faults, 1 unreadable\n",
        "absent.pt: unreadable: No such file or directory\n",
    )


def test_the_highest_exit_code_wins_in_any_order(save, command):
    paths = [save({"best": INF}, "notes.pt"), save(spoiled(), "bad.pt"), "absent.pt"]
    for codes in itertools.product(range(3), repeat=2):
        assert command(*(paths[code] for code in codes))[0] == max(codes)


def test_json(save, command):
    save({"w": spoiled()}, "bad.pt")
    code, out, err = command("bad.pt", "--json", "absent.pt")
    document = json.loads(out)
    assert (code, document["exit_code"], err) == (2, 2, "")
    assert document["files"][1]["error"] == "No such file or directory"
    assert document["files"][0] == {
        "path": "bad.pt",
        "status": "faults",
        "format": "torch-zip",
        "tensors": 1,
        "bytes_scanned": 48,
        "faults": [
            {
                "kind": "nonfinite",
                "name": "w",
                "message": "1 NaN, first at [1, 2]",
                "nan": 1,
                "posinf": 0,
                "neginf": 0,
                "first_index": [1, 2],
                "shape": [3, 4],
                "dtype": "float32",
            }
        ],
        "notes": [],
        "error": None,
    }


def test_ignore(save, command):
    path = save({"history": [NAN, NAN], "depth": spoiled(), "depth2": spoiled()})
    assert command(path, "--ignore", "history", "--ignore", "depth")[0] == 1
    assert command(path, "--ignore", "history[0]", "--ignore", "dep*")[0] == 1
    code, out, _ = command(path, "--ignore", "history", "--ignore", "dep*")
    assert (code, out.count("ignored as asked")) == (0, 4)


def test_a_long_list_is_cut_unless_all_is_asked_for(save, command):
    path = save([NAN] * 45)
    assert command(path)[1].splitlines()[31:] == ["  and 15 more faults; --all lists them"]
    assert len(command(path, "--all")[1].splitlines()) == 46


def test_names_are_escaped(save, command):
    name = "a\x1b[2J\nb\r\x7f\x9b\u202e\ud800é"
    path = save({name: spoiled(), "x" * 10**5: NAN}, "bell\a.pt")
    _, out, err = command(path, "gone\x1b.pt")
    assert r"a\x1b[2J\nb\r\x7f\x9b\u202e\ud800é" in out
    assert all(line.isprintable() and len(line) < 600 for line in (out + err).split("\n"))
    document = command(path, "--json")[1]
    assert document.replace("\n", "").isprintable()
    assert json.loads(document)["files"][0]["faults"][0]["name"] == name


def test_a_terminal_that_knows_only_ascii(save, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert check_command.main([str(save({"é": NAN}))]) == 1
    assert rb"\xe9" in sys.stdout.buffer.getvalue()


def test_a_closed_pipe_leaves_the_exit_code_alone(save, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert check_command.main([str(save(1.0, "a.pt")), str(save(NAN, "b.pt"))]) == 1


def test_a_folder(tmp_path, save, command):
    save(torch.ones(1), "run/epoch10.pt")
    save(torch.ones(1), "run/epoch2.pt")
    save(spoiled(), "run/best/pytorch_model.bin")
    save(spoiled(), "run/.git/objects/0a")
    np.save("run/poses.npy", np.ones(1))
    (tmp_path / "run/config.yaml").write_text("lr: 0.1")
    (tmp_path / "run/best/loop").symlink_to(tmp_path / "run")
    code, out, _ = command("run", "--json")
    assert code == 1
    assert list(statuses(out).items()) == [
        ("run/.git", "skipped"),
        ("run/config.yaml", "skipped"),
        ("run/epoch2.pt", "clean"),
        ("run/epoch10.pt", "clean"),
        ("run/poses.npy", "clean"),
        ("run/best/pytorch_model.bin", "faults"),
    ]
    assert command("run")[1].splitlines()[-2:] == [
        "4 files: 3 clean, 1 with faults; 2 skipped as not checkpoints",
        "newest sound checkpoint: run/epoch10.pt",
    ]


def test_a_name_that_starts_with_a_dash(save, command):
    save(spoiled(), "-dash.pt")
    save(torch.ones(1), "--json")
    code, out, _ = command("--all", "--", "-dash.pt", "--json")
    assert code == 1 and "-dash.pt: 1 fault" in out and "--json: clean" in out


def test_broken_checkpoints_in_a_folder_are_not_skipped(tmp_path, save, command):
    os.truncate(save(torch.ones(99), "run/model.bin"), 500)
    (tmp_path / "run/last.pth.tar").touch()
    (tmp_path / "run/link.ckpt").symlink_to("nowhere")
    (tmp_path / "run/latest").symlink_to("nowhere")
    assert statuses(command("run", "--json")[1]) == {
        "run/last.pth.tar": "unreadable",
        "run/latest": "unreadable",
        "run/link.ckpt": "unreadable",
        "run/model.bin": "unreadable",
    }


def test_a_folder_with_no_checkpoint_is_not_clean(tmp_path, command):
    (tmp_path / "notes.txt").write_text("to do")
    assert command(".") == (2, "", ".: unreadable: there is no checkpoint in this folder\n")


def test_no_file_is_a_usage_error(command):
    with pytest.raises(SystemExit, match="2"):
        command()


def test_a_slow_scan_logs_progress_on_stderr(save, command, monkeypatch):
    slow = functools.partial(Progress, clock=itertools.count(step=60).__next__)
    monkeypatch.setattr(check_command, "Progress", slow)
    save([torch.ones(250), torch.ones(750)], "a.pt")
    _, out, err = command("a.pt", "--json")
    assert statuses(out) == {"a.pt": "clean"}
    assert err == "[1/1] 25% of 4 kB: a.pt\n[1/1] 100% of 4 kB: a.pt\n"
    assert command("a.pt", "--no-progress")[2] == ""


def test_progress_on_a_terminal_waits_redraws_and_clears():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal, now = Terminal(), 0.0
    progress = Progress(terminal, lambda: now)
    progress.update("a.pt", 1, 2, 1, 100)
    assert terminal.getvalue() == ""
    now = 1.0
    progress.update("a.pt", 1, 2, 50, 100)
    progress.update("a.pt", 1, 2, 51, 100)
    progress.clear()
    line = "[1/2] 50% of 100 B: a.pt"
    assert terminal.getvalue() == f"\r{line}\r{' ' * len(line)}\r"
