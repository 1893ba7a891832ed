"""What numguard cannot read is refused, and never passes as clean."""

import array
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from numguard.checkpoints import check_file, check_folder
from tests.checkpoints.samples import NAN, note_kinds, save_safetensors, spoiled

pytestmark = pytest.mark.filterwarnings("ignore")


class Packed:
    def __init__(self, values):
        self.blob = {"data": np.asarray(values, "f4").tobytes()}


class Tokenizer(Packed):
    pass


@pytest.mark.parametrize("packed", [Packed([NAN] * 100), array.array("f", [NAN] * 100)])
def test_weights_that_an_object_packs_itself(save, packed):
    path = save({"model": packed, "scale": torch.ones(1)}, pickle_protocol=4)
    report = check_file(path)
    assert (report.status, note_kinds(report)["model"]) == ("incomplete", "unchecked")
    assert check_file(path, ignore="model").status == "clean"


def test_bytes_that_are_not_the_weights(save):
    assert check_file(save([Packed(range(100)), torch.ones(200)])).status == "clean"
    assert check_file(save([Tokenizer(range(100)), torch.ones(1)])).status == "clean"


def write_package(path):
    with torch.package.PackageExporter(str(path)) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "model.pkl", {"w": spoiled()})


def write_export(path):
    """The layout of `torch.export.save`, which takes seconds to import."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/archive_format", "pt2")
        archive.writestr("model/data/weights/weight_0", spoiled().numpy().tobytes())


def write_joblib(path):
    """It puts an array's bytes in the middle of the pickle."""
    start = pickle.dumps({"w": Packed([])}, 4)[:-2]
    path.write_bytes(start + b"\x0f" + b"\xff" * 15 + spoiled().numpy().tobytes() + b"s.")


@pytest.mark.parametrize(
    "write",
    [
        write_package,
        write_export,
        write_joblib,
        lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)),
        lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(99)),
    ],
)
def test_other_formats_are_never_the_newest_sound_checkpoint(tmp_path, save, write):
    older = save({"w": torch.ones(1)}, "step_1.pt")
    write(tmp_path / "step_2.pt")
    assert check_file(tmp_path / "step_2.pt").status == "unreadable"
    report = check_folder(tmp_path)
    assert (report.exit_code, report.newest_sound) == (2, str(older))


def test_a_distributed_checkpoint_whose_chunks_are_not_torchs_or_are_damaged(tmp_path):
    weights = nn.Linear(9, 9).state_dict()
    dcp.save(weights, checkpoint_id=tmp_path)
    (shard,) = tmp_path.glob("*.distcp")
    data = weights["weight"].numpy().tobytes()
    shard.write_bytes(shard.read_bytes().replace(data, data[4:] + data[:4]))
    assert "does not match its checksum" in check_file(tmp_path).error
    size = shard.stat().st_size
    save_safetensors(weights, shard)
    os.truncate(shard, size)
    assert "not written by torch.save" in check_file(tmp_path).error


def test_a_vast_text_ply_is_refused(tmp_path):
    pytest.importorskip("plyfile")
    path = tmp_path / "points.ply"
    path.write_text("ply\nformat ascii 1.0\nelement vertex 1\nproperty float x\nend_header\n")
    os.truncate(path, (1 << 30) + 1)
    assert "save it as binary" in check_file(path).error
