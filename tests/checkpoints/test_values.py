"""Counting in pieces, and what is a note rather than a fault."""

import os
import random
import tracemalloc

import numpy as np
import pytest
import torch

from numguard.checkpoints import check_file, spans, stored
from tests.checkpoints.samples import INF, NAN, faults, note_kinds


def random_view(rng):
    shape = [rng.randint(1, 7) for _ in range(rng.randint(1, 4))]
    choices = rng.choices([1.0, NAN, INF, -INF], [30, 1, 1, 1], k=int(np.prod(shape)))
    base = torch.tensor(choices).reshape(shape).to(rng.choice([torch.float64, torch.bfloat16]))
    view = base[tuple(slice(rng.randrange(size), None, rng.randint(1, 2)) for size in shape)]
    if rng.random() < 0.3:
        view = view.expand(3, *view.shape)
    if rng.random() < 0.3 and view.shape[-1] > 2:
        view = view.unfold(-1, 2, 1)
    return view.permute(rng.sample(range(view.ndim), view.ndim))


@pytest.mark.parametrize("piece_bytes", [4, 50, 1 << 20])
def test_counts_match_torch_however_a_view_is_cut(check, monkeypatch, piece_bytes):
    monkeypatch.setattr(stored, "PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(spans, "_SMALLEST_MAPPING", 16)
    rng = random.Random(piece_bytes)
    views = {f"t{number}": random_view(rng) for number in range(80)}
    expected = {
        name: (
            *(int(test(view).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf)),
            tuple((~view.isfinite()).nonzero()[0].tolist()),
        )
        for name, view in views.items()
        if not view.isfinite().all()
    }
    found = [fault.values for fault in check(views).faults]
    assert len(expected) > 10
    assert {v.name: (v.nan, v.posinf, v.neginf, v.first_index) for v in found} == expected


@pytest.mark.parametrize("kind", ["zip", "legacy", "big-endian", "compressed"])
def test_a_large_file_is_never_held_in_memory(tmp_path, save, monkeypatch, kind):
    monkeypatch.setattr(stored, "PIECE_BYTES", 1 << 19)
    array = np.zeros((2048, 2048), np.float32)
    array[-1, -1] = NAN
    path = tmp_path / "large.npz"
    if kind == "big-endian":
        np.savez(path, w=array.astype(">f4"))
    elif kind == "compressed":
        np.savez_compressed(path, w=array)
    else:
        path = save({"w": torch.from_numpy(array)}, _use_new_zipfile_serialization=kind == "zip")
    steps = []
    tracemalloc.start()
    try:
        report = check_file(path, progress=lambda done, total: steps.append((done, total)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert faults(report) == {"w": (2047, 2047)}
    assert peak < array.nbytes / 4
    assert steps == [(piece << 19, array.nbytes) for piece in range(1, 33)]


def test_a_file_that_shrinks_during_the_scan(save):
    path = save([torch.ones(1 << 17), torch.ones(1 << 17)])
    report = check_file(path, progress=lambda *_: os.truncate(path, 1000))
    assert "still being written" in report.error


def test_offsets_beyond_four_gigabytes(tmp_path):
    # Two elements far apart in a file with a hole, so nothing large is written or read.
    far = 5 << 30
    with open(tmp_path / "sparse", "w+b") as file:
        file.seek(far)
        file.write(np.float32(NAN).tobytes())
        file.flush()
        element = stored.Element.of_torch(torch.float32)
        tensor = stored.StoredTensor.at(spans.file_span(file), element, [2], [far - 4096], 4096)
        pieces = [(corner, piece.load().isnan().tolist()) for corner, piece in tensor.pieces()]
    assert pieces == [((0,), [False]), ((1,), [True])]


@pytest.mark.parametrize("piece_bytes", [8, 1 << 20])
def test_masks_are_notes_and_near_misses_are_faults(check, monkeypatch, piece_bytes):
    monkeypatch.setattr(stored, "PIECE_BYTES", piece_bytes)
    causal = torch.full((4, 4), -INF).triu(1)
    masks = {"causal": causal, "half": causal.half(), "small": causal.to(torch.float8_e5m2)}
    misses = {
        "no_zero": torch.full((4,), -INF),
        "positive": -causal,
        "other_value": torch.tensor([0, -INF, 0, 0, 0, 1e-30]),
        "with_nan": torch.tensor([0, -INF, NAN]),
    }
    report = check(masks | misses)
    assert list(faults(report)) == list(misses)
    assert note_kinds(report) == dict.fromkeys(masks, "mask")


def test_infinite_numbers_are_notes_and_nans_are_faults(check):
    optimizer = torch.optim.SGD([torch.ones(1)])
    content = {
        "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer).state_dict(),
        "observer": {"min_val": torch.tensor(INF), "max_val": torch.tensor(-INF)},
        "limit": np.float32(INF),
        "losses": [1.0, NAN],
        "best_loss": torch.tensor(NAN),
        "logit_scale": torch.tensor(INF),
        "max_pool.bias": torch.tensor([INF]),
        "best_weights": torch.tensor([1, INF]),
    }
    report = check(content)
    assert list(faults(report)) == ["losses[1]", *list(content)[4:]]
    assert {"scheduler.best", "observer.min_val", "observer.max_val", "limit"} <= {
        note.name for note in report.notes if note.kind == "infinity"
    }
