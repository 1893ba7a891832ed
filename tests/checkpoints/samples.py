import math
import os
import zipfile

import pytest
import torch
from torch import nn

NAN, INF = math.nan, math.inf


def spoiled(dtype=torch.float32):
    """A NaN at [1, 2], and nothing else wrong."""
    tensor = torch.ones(3, 4)
    tensor[1, 2] = NAN
    return tensor.to(dtype)


def faults(report):
    assert report.error is None
    return {fault.name: fault.values and fault.values.first_index for fault in report.faults}


def note_kinds(report):
    return {note.name: note.kind for note in report.notes}


def network(width=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step(lambda: torch.tensor(1.0))
    return optimizer


def save_safetensors(tensors, path, **options):
    pytest.importorskip("safetensors.torch").save_file(tensors, path, **options)


def rewrite_zip(path, edit, compression=zipfile.ZIP_STORED):
    """`edit(record, data)` gives each record's new data, or None to leave it out."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            if (edited := edit(name.partition("/")[2], data)) is not None:
                archive.writestr(name, edited)
    return path


def backdate(oldest_first):
    for age, path in enumerate(oldest_first):
        os.utime(path, (1e9 + 1000 * age,) * 2)
