"""Distributed checkpoints, PLY files, several saves in one file, and what safetensors refuses."""

import json
import os
import pickle
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict

from numguard.checkpoints import check_file, check_folder
from tests.checkpoints.samples import INF, NAN, faults, network, spoiled, stepped
from tests.groups import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_sharded():
    from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

    whole = torch.ones(5, 4)
    whole[4, 1], whole[3, 3] = NAN, INF
    mesh = init_device_mesh("cpu", (2,))
    state = {f"by{dim}": distribute_tensor(whole, mesh, [Shard(dim)]) for dim in (0, 1)}
    state["one_row"] = distribute_tensor(torch.ones(1, 2), mesh, [Shard(0)])
    dcp.save({"model": state, "loss": NAN}, checkpoint_id="step_1")


def test_a_checkpoint_of_two_ranks(tmp_path):
    on_two_ranks(save_sharded, tmp_path)
    folder = tmp_path / "step_1"
    report = check_file(folder)
    assert (report.format, report.tensors) == ("torch-distributed", 3)
    assert faults(report) == {"model.by0": (3, 3), "model.by1": (3, 3), "loss": ()}
    found = next(each.values for each in report.faults if each.name == "model.by0")
    assert (found.nan, found.posinf, found.shape) == (1, 1, (5, 4))
    os.truncate(folder / "__1_0.distcp", 100)
    assert check_file(folder).error.startswith("__1_0.distcp: cut off")
    os.remove(folder / "__1_0.distcp")
    assert check_file(folder).error == "a shard is missing: __1_0.distcp"
    os.remove(folder / ".metadata")
    assert ".metadata is missing" in check_folder(folder).files[0].error


def test_a_distributed_checkpoints_optimizer_is_compared_by_name(tmp_path):
    model = network()
    weights, state = get_state_dict(model, stepped(torch.optim.Adam(model.parameters())))
    dcp.save({"model": weights, "optim": state}, checkpoint_id=tmp_path / "step_9")
    weights["2.bias"] = torch.ones(7)
    dcp.save({"model": weights, "optim": state}, checkpoint_id=tmp_path / "step_10")
    report = check_folder(tmp_path)
    assert report.newest_sound == str(tmp_path / "step_9") and report.files[0].notes == []
    assert [fault.message[:7] for fault in report.files[1].faults] == ["2.bias:"]


def test_the_metadata_is_never_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload()))
    assert "damaged" in check_file(tmp_path).error and not (tmp_path / "ran").exists()


@pytest.fixture
def ply(tmp_path):
    plyfile = pytest.importorskip("plyfile")

    def ply(faces=False, **options):
        splats = np.ones(4, [("x", "f4"), ("red", "u1"), ("opacity", "f4"), ("scale_0", "f8")])
        splats["opacity"][2], splats["scale_0"][3] = NAN, -INF
        elements = [plyfile.PlyElement.describe(splats, "vertex")]
        if faces:
            rows = np.array([([0, 1, 2],)], [("vertex_indices", "i4", (3,))])
            elements.append(plyfile.PlyElement.describe(rows, "face"))
        plyfile.PlyData(elements, **options).write(tmp_path / "point_cloud.ply")
        return tmp_path / "point_cloud.ply"

    return ply


SPOILED_SPLATS = {"vertex.opacity": (2,), "vertex.scale_0": (3,)}


@pytest.mark.parametrize("faces", [False, True])
@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
def test_ply(ply, faces, options):
    path = ply(faces, **options)
    assert faults(check_file(path)) == SPOILED_SPLATS
    assert check_folder(path.parent).exit_code == 1
    os.truncate(path, path.stat().st_size - 6)
    assert "cut off" in check_file(path).error


@pytest.mark.parametrize("newline", [b"\r\n", b"\r"])
def test_a_text_ply_from_another_system(ply, newline):
    path = ply(text=True)
    path.write_bytes(path.read_bytes().replace(b"\n", newline) + newline)
    assert faults(check_file(path)) == SPOILED_SPLATS


@pytest.mark.parametrize("text", [False, True])
def test_a_header_as_other_programs_write_it(ply, text):
    path = ply(text=text)
    opening = "\ufeffply \r\ncomment TextureFile café.png\n\n".encode()
    path.write_bytes(opening + path.read_bytes()[4:].replace(b"end_header", b"end_header "))
    assert faults(check_file(path)) == SPOILED_SPLATS


@pytest.mark.parametrize(("text", "count"), [(False, b"2"), (True, b"2"), (True, b"3")])
def test_rows_beyond_the_headers_count_do_not_pass(ply, text, count):
    path = ply(text=text)
    path.write_bytes(path.read_bytes().replace(b"vertex 4", b"vertex " + count))
    assert check_folder(path.parent).exit_code == 2


def test_without_plyfile_the_message_names_it(ply, monkeypatch):
    path = ply()
    monkeypatch.setitem(sys.modules, "plyfile", None)
    assert "pip install plyfile" in check_file(path).error


def legacy(content, file):
    torch.save(content, file, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("second", [legacy, pickle.dump, torch.save])
@pytest.mark.parametrize("first", [legacy, pickle.dump, torch.save])
def test_a_second_save_into_one_file_never_passes_as_clean(tmp_path, first, second):
    with open(tmp_path / "two.pt", "wb") as file:
        first({"w": torch.ones(2)}, file)
        second({"w": spoiled()}, file)
    report = check_file(tmp_path / "two.pt")
    if torch.save in (first, second):
        assert report.status in ("unreadable", "incomplete")
    else:
        assert faults(report) == {"[1].w": (1, 2)}


def entry(start, end, shape=None, dtype="F32"):
    shape = [(end - start) // 4] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


PAIR = {"a": entry(0, 8), "b": entry(8, 16)}
HEADERS = {
    "plain": (PAIR, 16),
    "listed backwards": (dict(reversed(PAIR.items())), 16),
    "trailing bytes": (PAIR, 20),
    "short": (PAIR, 12),
    "gap": ({"a": entry(0, 4), "b": entry(8, 16)}, 16),
    "gap at the start": ({"b": entry(8, 16)}, 16),
    "overlap": ({"a": entry(0, 12), "b": entry(8, 16)}, 16),
    "the same bytes twice": ({"a": entry(0, 16), "b": entry(0, 16)}, 16),
    "an empty tensor between": (PAIR | {"e": entry(8, 8)}, 16),
    "an empty tensor inside": (PAIR | {"e": entry(4, 4)}, 16),
    "no tensor": ({}, 0),
    "shape too small": ({"a": entry(0, 16, [2])}, 16),
    "shape too large": ({"a": entry(0, 16, [5])}, 16),
    "packed floats": ({"a": entry(0, 4, [8], "F4")}, 4),
    "too few packed floats": ({"a": entry(0, 4, [6], "F4")}, 4),
    "text metadata": (PAIR | {"__metadata__": {"step": "1"}}, 16),
    "null metadata": (PAIR | {"__metadata__": None}, 16),
    "numeric metadata": (PAIR | {"__metadata__": {"step": 1}}, 16),
    "a space first": (f" {json.dumps(PAIR)}", 16),
    "a newline first": (f"\n{json.dumps(PAIR)}", 16),
    "spaces last": (f"{json.dumps(PAIR)}   ", 16),
    "zeros last": (f"{json.dumps(PAIR)}\0\0", 16),
    "a byte order mark": (f"\ufeff{json.dumps(PAIR)}", 16),
}


@pytest.mark.parametrize("case", HEADERS)
def test_safetensors_are_judged_as_the_library_judges_them(tmp_path, case):
    safetensors = pytest.importorskip("safetensors")
    header, size = HEADERS[case]
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(size))
    try:
        safetensors.safe_open(path, "numpy")
        expected = "clean"
    except safetensors.SafetensorError:
        expected = "unreadable"
    assert check_file(path).status == expected
