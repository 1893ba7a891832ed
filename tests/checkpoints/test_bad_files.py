"""Files that are cut off, foreign, absurd or carry code."""

import gzip
import io
import os
import pickle
import random
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch

from numguard import optimizer_state_dict
from numguard.checkpoints import check_file
from tests.checkpoints.samples import (
    faults,
    network,
    rewrite_zip,
    save_safetensors,
    spoiled,
    stepped,
)


def training_state():
    model = network(2)
    state = optimizer_state_dict(model[0], stepped(torch.optim.Adam(model[0].parameters())))
    return {"model": model[0].state_dict(), "optimizer": state, "a": np.ones(2)}


WRITERS = {
    "zip": lambda file: torch.save(training_state(), file),
    "legacy": lambda file: torch.save(training_state(), file, _use_new_zipfile_serialization=False),
    "pickle": lambda file: pickle.dump(training_state(), file),
    "safetensors": lambda file: save_safetensors({"w": spoiled(), "i": torch.arange(3)}, file.name),
    "npy": lambda file: np.save(file, np.ones(20)),
    "npy-objects": lambda file: np.save(file, np.array({"a": np.ones(2, "f4,f8")}, object)),
    "npz": lambda file: np.savez(file, a=np.ones(20)),
    "npz-compressed": lambda file: np.savez_compressed(file, a=np.arange(200.0)),
}


@pytest.fixture(params=WRITERS)
def sample(request, tmp_path):
    with open(tmp_path / "sample", "wb") as file:
        WRITERS[request.param](file)
    assert check_file(tmp_path / "sample").error is None
    return tmp_path / "sample"


@pytest.fixture
def refusal(command):
    """The one line with which the command refuses a file."""

    def refusal(path):
        code, out, err = command(path)
        assert (code, out, err.count("\n")) == (2, "", 1)
        assert err.startswith(f"{path}: unreadable: ")
        return err

    return refusal


@pytest.fixture
def with_pickle(save):
    def with_pickle(opcodes):
        data = b"\x80\x02" + opcodes + b"."
        return rewrite_zip(save({}), lambda record, old: data if record == "data.pkl" else old)

    return with_pickle


def test_a_file_cut_anywhere_is_refused(sample, refusal):
    size = sample.stat().st_size
    for length in range(size - 1, 32, -max(size // 40, 1)):
        os.truncate(sample, length)
        assert "cut off" in refusal(sample)


def test_random_damage_never_gives_a_traceback(sample, command):
    rng, original = random.Random(0), sample.read_bytes()
    codes = set()
    for _ in range(150):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        sample.write_bytes(data)
        code, _, err = command(sample)
        assert err.count("\n") == (code == 2)
        codes.add(code)
    assert 2 in codes and len(codes) > 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"epoch,loss\n1,0.5\n", "starts with b'epoch,lo'"),
        (b"\x89PNG\r\n\x1a\n" + bytes(600), "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Quota exceeded", "web page"),
        (gzip.compress(b"data", mtime=0), "gzip"),
        (pickle.dumps({"lr": 0.1}), "no tensor"),
        (b"\x93NUMPY\x02\x00" + (20_000).to_bytes(4, "little") + b"(" * 20_000, "absurdly long"),
        (b"\x93NUMPY\x01\x00" + (9_000).to_bytes(2, "little") + b"(" * 9_000, "header"),
        ((100_005).to_bytes(8, "little") + b'{"a":' + b"[" * 100_000, "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_foreign_files(tmp_path, refusal, content, cause):
    (tmp_path / "model.pt").write_bytes(content)
    assert cause in refusal(tmp_path / "model.pt")


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_other_archives(tmp_path, save, refusal, kind):
    save(spoiled(), "run/model.pt")
    assert f"a {kind} archive" in refusal(
        shutil.make_archive(tmp_path / "run", kind, tmp_path / "run")
    )


def test_a_missing_file_and_a_pipe(tmp_path, refusal):
    assert "No such file" in refusal(tmp_path / "absent.pt")
    os.mkfifo(tmp_path / "pipe.pt")
    assert "not a regular file" in refusal(tmp_path / "pipe.pt")


@pytest.mark.parametrize(("data", "cause"), [(None, "is missing"), (b"1234", "48 bytes")])
def test_lost_tensor_data(save, refusal, data, cause):
    path = rewrite_zip(save(spoiled()), lambda record, old: data if record == "data/0" else old)
    assert cause in refusal(path)


def test_archives_back_to_back_do_not_pass_as_the_last_one(tmp_path, save, refusal):
    parts = [save(tensor).read_bytes() for tensor in (spoiled(), torch.ones(1))]
    (tmp_path / "__0_0.distcp").write_bytes(b"".join(parts))
    assert "several archives" in refusal(tmp_path / "__0_0.distcp")


def test_a_stray_member_of_an_npz_is_noted(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.ones(1))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("extra.pt", "")
    assert [note.name for note in check_file(tmp_path / "a.npz").notes] == ["extra.pt"]


DEEP = 50_000


@pytest.mark.parametrize(
    "opcodes",
    [
        pytest.param(b"]" * DEEP + b"a" * (DEEP - 1), id="lists"),
        pytest.param(b"}K\x00" * DEEP + b"N" + b"s" * DEEP, id="dicts"),
        pytest.param(b"})" + b"\x85" * DEEP + b"Ns", id="tuples as a key"),
        pytest.param(b"ca\nb\n" + b")R" * DEEP, id="calls"),
    ],
)
def test_absurd_nesting(with_pickle, refusal, opcodes):
    assert "nested more than 200 levels" in refusal(with_pickle(opcodes))


@pytest.mark.parametrize("opening", [b"]", b"]("])
def test_absurd_nesting_is_refused_before_the_rest_is_parsed(with_pickle, refusal, opening):
    assert "nested" in refusal(with_pickle(opening * DEEP + b"\xff not an opcode"))


def test_deep_but_sane_nesting_is_read(check):
    content = spoiled()
    for _ in range(190):
        content = {"a": content}
    assert list(faults(check(content))) == [".".join("a" * 190)]


def test_a_length_is_checked_before_anything_is_allocated(with_pickle, refusal):
    assert "cut off" in refusal(with_pickle(b"\x8e" + (1 << 60).to_bytes(8, "little")))


def test_shared_and_cyclic_containers_are_visited_once(check):
    shared = [spoiled()]
    for _ in range(100):
        shared = [shared, shared]
    shared.append(shared)
    assert list(faults(check(shared))) == ["[0]" * 101]


class MakesFolder:
    def __init__(self, path, tensor):
        self.path, self.tensor = str(path), tensor

    def __reduce__(self):
        return os.mkdir, (self.path,), {"tensor": self.tensor}


class PickledStorage:
    """Torch's own rebuilder for this calls `torch.load(weights_only=False)`."""

    def __init__(self, content):
        self.file = io.BytesIO()
        torch.save(content, self.file, _use_new_zipfile_serialization=False)

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.file.getvalue(),)


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda content, file: torch.save(content, file, _use_new_zipfile_serialization=False),
        lambda content, file: torch.save(PickledStorage(content), file),
        lambda content, file: np.save(file, np.array(content, object)),
        lambda content, file: np.savez(file, a=np.array(content, object)),
        pickle.dump,
    ],
)
def test_code_in_a_file_is_never_run(tmp_path, write):
    with open(tmp_path / "model", "wb") as file:
        write(MakesFolder(tmp_path / "ran", spoiled()), file)
    report = check_file(tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    assert list(faults(report).values()) == [(1, 2)]
    assert "mkdir" in report.notes[0].message


def test_no_module_is_imported(tmp_path, with_pickle, monkeypatch):
    (tmp_path / "named_in_a_file.py").write_text("thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert check_file(with_pickle(b"cnamed_in_a_file\nthing\n)R")).status == "clean"
    assert "named_in_a_file" not in sys.modules
