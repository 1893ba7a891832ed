"""NumPy and safetensors files."""

import json
import pickle

import numpy as np
import pytest
import torch

from numguard.checkpoints import check_file
from tests.checkpoints.samples import INF, NAN, faults, note_kinds, save_safetensors, spoiled

BAD = spoiled().numpy()


@pytest.fixture
def check_npy(tmp_path):
    def check_npy(array, **options):
        with open(tmp_path / "array.npy", "wb") as file:
            np.lib.format.write_array(file, array, **options)
        return check_file(tmp_path / "array.npy")

    return check_npy


@pytest.mark.parametrize("layout", "CF")
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("code", ["f2", "f4", "f8", "g", "c8", "c16", "G"])
def test_npy_dtypes_byte_orders_and_layouts(check_npy, code, byte_order, layout):
    array = np.full((3, 4), np.finfo(code).max, byte_order + code, layout)
    assert check_npy(array).status == "clean"
    array[1, 2], array[2, 0] = NAN, -INF
    found = check_npy(array).faults[0].values
    assert (found.nan, found.posinf, found.neginf, found.first_index) == (1, 0, 1, (1, 2))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_versions(check_npy, version):
    assert faults(check_npy(BAD, version=version)) == {"(root)": (1, 2)}


def test_packed_records(check_npy, check):
    records = np.zeros(3, [("id", "u1"), ("xyz", ">f4", (2,)), ("inner", [("w", "f8")])])
    records["xyz"][2, 1], records["inner"]["w"][1] = NAN, INF
    assert faults(check_npy(records)) == faults(check(records)) == {"xyz": (2, 1), "inner.w": (1,)}


def test_an_object_array_holding_a_dict(check_npy):
    content = np.array({"pose": BAD, "weights": [spoiled()], "name": "scan"}, object)
    assert faults(check_npy(content)) == {"pose": (1, 2), "weights[0]": (1, 2)}


def test_several_arrays_in_one_npy(tmp_path):
    with open(tmp_path / "log.npy", "wb") as file:
        np.save(file, np.ones(3))
        np.save(file, BAD)
        file.write(b"tail")
    report = check_file(tmp_path / "log.npy")
    assert (faults(report), note_kinds(report)) == ({"[1]": (1, 2)}, {"[2]": "unchecked"})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_npz(tmp_path, write):
    others = {"labels": np.arange(3), "text": np.array(["a"]), "empty": np.ones((0, 2))}
    write(tmp_path / "a.npz", big=BAD.astype(">f8"), raw=np.zeros(2, "V2"), one=NAN, **others)
    report = check_file(tmp_path / "a.npz")
    assert faults(report) == {"big": (1, 2), "one": ()}
    assert note_kinds(report) == {"raw": "unchecked"}


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_numpy_objects_inside_a_checkpoint(check, protocol):
    cube = np.ones((2, 3, 4), ">f4")
    cube[1, 2, 3] = NAN
    half_masked = np.ma.array([NAN, 1.0, NAN], mask=[True, False, False])
    content = {
        "permuted": cube.transpose(1, 2, 0),
        "fortran": np.asfortranarray(BAD),
        "masked": half_masked,
        "scalars": [np.float32(NAN), np.float64(1), np.int64(3), np.complex64(NAN), np.str_("")],
        "others": [np.array(["2020"], "M8[D]"), np.ones(0), np.bool_(True), np.array(["a"])],
        "generators": [np.random.RandomState(0), np.random.default_rng(0), np.random.get_state()],
    }
    assert faults(check(content, pickle_protocol=protocol)) == {
        "permuted": (2, 3, 1),
        "fortran": (1, 2),
        "masked": (2,),
        "scalars[0]": (),
        "scalars[3]": (),
    }


def test_safetensors(tmp_path):
    dtypes = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64]
    dtypes += [torch.float8_e4m3fn, torch.float8_e5m2]
    bad = {str(dtype): spoiled(dtype) for dtype in dtypes}
    good = {"ids": torch.arange(3), "scalar": torch.tensor(1.0), "empty": torch.ones(0, 2)}
    save_safetensors(bad | good, tmp_path / "model.bin", metadata={"format": "pt"})
    report = check_file(tmp_path / "model.bin")
    assert (report.format, report.tensors) == ("safetensors", 10)
    assert faults(report) == dict.fromkeys(bad, (1, 2))


def test_unaligned_safetensors_that_start_like_a_pickle(tmp_path):
    entries = {
        "new": {"dtype": "F5", "shape": [1], "data_offsets": [0, 1]},
        "w": {"dtype": "F32", "shape": [3, 4], "data_offsets": [1, 49]},
    }
    header = json.dumps(entries).encode().ljust(0x0280)
    path = tmp_path / "model.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"\0" + BAD.tobytes())
    report = check_file(path)
    assert (faults(report), note_kinds(report)) == ({"w": (1, 2)}, {"new": "unchecked"})
