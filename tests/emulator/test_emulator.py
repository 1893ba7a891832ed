"""That the emulator can fail, and what only it can count."""

import os
import subprocess
import sys

import pytest
import torch

import numguard as ng
from tests import native
from tests.emulator.loading import emulated, using
from tests.ops.support import FLOATS
from tests.ops.test_finite import assert_every_edge_is_seen


@pytest.mark.parametrize(
    ("mutant", "error", "words"),
    [
        ("dropped_barrier", AssertionError, None),
        ("short_tail", AssertionError, None),
        ("misaligned", RuntimeError, "misaligned address"),
    ],
)
def test_a_planted_bug_is_caught(gpu, mutant, error, words):
    assert_every_edge_is_seen("cpu", torch.float32)
    with using(emulated(mutant)), pytest.raises(error, match=words):
        assert_every_edge_is_seen("cpu", torch.float32)


def test_launch_counts(gpu):
    def launches(call):
        before = gpu.meters.launches
        call()
        return gpu.meters.launches - before

    tensors = [
        torch.ones(2, 3, 2, 2, dtype=FLOATS[i % 4]).contiguous(memory_format=torch.channels_last)
        for i in range(600)
    ]
    points, focal = (
        torch.rand(2, 5000, 3).add(1).requires_grad_(),
        torch.ones(2, 1, requires_grad=True),
    )
    rows, index = torch.ones(50, 8), torch.arange(60)
    table = ng.CoordinateMap(index[:50, None])
    assert launches(lambda: ng.check_finite_(tensors, inv_scale=torch.ones(1))) == 1
    assert launches(lambda: ng.check_finite_(tensors * 2)) == 2
    assert launches(lambda: ng.safe_div(points, points).sum().backward()) == 2
    assert launches(lambda: ng.safe_project(points, pose=torch.eye(4)).sum().backward()) == 2
    assert (
        launches(lambda: ng.safe_project(points, focal, torch.ones(1, 2), distortion=[0.1] * 4))
        == 1
    )
    assert launches(lambda: ng.safe_index_select(rows, 0, index, on_bad="fill")) == 1
    assert (
        launches(lambda: ng.safe_index_add_(rows, 0, index, torch.ones(60, 8), on_bad="drop")) == 1
    )
    assert launches(lambda: table.gather(rows, index[:, None], "fill")) == 1


def test_labels_beyond_the_ledgers_slots_are_still_counted(gpu, monkeypatch):
    monkeypatch.setattr(ng.ledger, "_device_ledgers", [])
    with using(emulated("crowded")) as kernels:
        for label in range(kernels.module.LEDGER_SLOTS + 9):
            ng.safe_div(torch.ones(1), 0, name=str(label))
    counted = ng.events()
    assert (
        counted["(other labels)", "zero_denominator"] == 10
        and counted["0", "zero_denominator"] == 1
    )


def under_address_sanitizer(*arguments):
    native.build("sanitized")
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = dict(
        os.environ,
        LD_PRELOAD=" ".join(libraries),
        ASAN_OPTIONS="detect_leaks=0",
        NUMGUARD_TEST_SANITIZED="1",
    )
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=native.ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )


@pytest.mark.exhaustive
def test_wild_indices_under_address_sanitizer(gpu):
    result = under_address_sanitizer(
        "-m",
        "pytest",
        "-qs",
        "--all",
        "tests/ops/test_wild_indices.py",
        "--backend=wide",
        "--backend=emulated",
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernels", ["emulated()", "on_cpu('wide')"])
def test_address_sanitizer_sees_a_read_past_a_tensor(gpu, kernels):
    code = f"""
import numpy as np, torch, numguard as ng
from tests.emulator import loading
with loading.using(loading.{kernels}):
    ng.safe_index(np.lib.stride_tricks.as_strided(torch.zeros(4).numpy(), (5,)), np.array([4]))"""
    assert "heap-buffer-overflow" in under_address_sanitizer("-c", code).stderr
