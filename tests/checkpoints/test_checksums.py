"""Damage that leaves every value finite."""

import contextlib
import io
import random
import zipfile

import numpy as np
import pytest
import torch

from numguard.checkpoints import check_file, file_check, spans, stored
from tests.checkpoints.samples import faults, rewrite_zip, spoiled

ARRAYS = {"w": np.arange(1.0, 9.0), "ids": np.arange(4), "none": np.ones(0)}
TENSORS = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}


@contextlib.contextmanager
def without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(True)


def load_npz(path):
    with np.load(path) as archive:
        return dict(archive)


def damaged_copies(path, count):
    """Rewrites the file each time, with one bit or one byte changed."""
    rng, original = random.Random(0), path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for _ in range(count):
            data = bytearray(original)
            data[rng.randrange(len(data))] ^= rng.choice(
                [1 << rng.randrange(8), rng.randint(1, 255)]
            )
            file.seek(0)
            file.write(data)
            yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("write", "load"),
    [
        (lambda file: torch.save(TENSORS, file), torch.load),
        (lambda file: np.savez(file, **ARRAYS), load_npz),
        (lambda file: np.savez_compressed(file, **ARRAYS), load_npz),
    ],
    ids=["torch", "npz", "compressed"],
)
def test_a_clean_archive_loads_as_it_was_saved(tmp_path, is_short, write, load):
    path, statuses = tmp_path / "sample", set()
    with open(path, "wb") as file:
        write(file)
    for _ in damaged_copies(path, 600 if is_short else 10_000):
        statuses.add(status := check_file(path).status)
        if status == "clean":
            loaded = {name: each.tolist() for name, each in load(path).items()}
            assert loaded == {name: each.tolist() for name, each in ARRAYS.items()}
    assert statuses == {"clean", "unreadable"}


@pytest.mark.torch_from(2, 6)
@pytest.mark.filterwarnings("ignore")
def test_an_archive_saved_without_checksums_is_clean_only_if_it_loads(save):
    with without_checksums():
        assert faults(check_file(save({"w": spoiled()}))) == {"w": (1, 2)}
        path = save(TENSORS)
    clean = 0
    for _ in damaged_copies(path, 600):
        if check_file(path).status == "clean":
            clean += 1
            torch.load(path, weights_only=False, map_location="cpu")
    assert 100 < clean < 500


@pytest.mark.torch_from(2, 5)
def test_an_archive_whose_data_was_never_written(save):
    with torch.serialization.skip_data():
        path = save(TENSORS)
    assert "does not match its checksum" in check_file(path).error


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("spot", [0, 333, 999])
def test_every_byte_is_summed_however_the_tensors_view_it(save, monkeypatch, compression, spot):
    for module in stored, spans:
        monkeypatch.setattr(module, "PIECE_BYTES", 256)
    flat = torch.arange(1000.0)
    path = save([flat[600:700], flat[100:300].view(10, 20).t(), flat[250:650:2]])
    rewrite_zip(path, lambda _, data: data, compression)
    assert check_file(path).status == "clean"
    with zipfile.ZipFile(path) as archive:
        checksum = archive.getinfo("checkpoint/data/0").CRC.to_bytes(4, "little")
    flat[spot] += 1
    rewrite_zip(
        path, lambda n, data: flat.numpy().tobytes() if n == "data/0" else data, compression
    )
    with zipfile.ZipFile(path) as archive:
        changed = archive.getinfo("checkpoint/data/0").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(changed, checksum))
    assert "data/0" in check_file(path).error


def test_data_is_fetched_once_and_integers_show_progress(save, monkeypatch):
    monkeypatch.setattr(file_check, "PIECE_BYTES", 1000)
    path = save({"w": torch.ones(30_000), "ids": torch.arange(20_000)})
    fetched, calls = [], []

    class Counting(io.FileIO):
        def read(self, size):
            fetched.append(size)
            return super().read(size)

    monkeypatch.setattr(file_check, "open", Counting, raising=False)
    report = check_file(path, progress=lambda done, total: calls.append(done / total))
    assert (report.status, report.bytes_scanned) == ("clean", 120_000)
    assert 280_000 < sum(fetched) < 300_000
    assert calls == sorted(calls) and calls[0] < 0.5 and calls[-1] > 0.99


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"_rebuild_tensor_v2", b"_rebuild_tensnr_v2"),
        (b"OrderedDict", b"OrderedDibt"),
        (b"storage", b"storagd"),
        (b"\x80\x02M\xe9\x03", b"\x80\x02M\xe8\x03"),
        (b"\x80\x02]", b"\x80\x22]"),
    ],
    ids=range(5),
)
def test_damaged_records_where_the_format_has_no_checksum(save, old, new):
    path = save(TENSORS, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises((AttributeError, RuntimeError, ValueError)):
        torch.load(path, weights_only=False)
    assert "damaged" in check_file(path).error
