"""Which GPUs a build is for, and what a user is told when it cannot run."""

import os
import runpy
import types
from pathlib import Path

import pytest
import torch

import numguard as ng
from numguard._core import gateway, rebuilding

CUDA_12_1 = "50 60 61 70 72 75 80 86 87 89 90"
CUDA_13 = "75 80 86 87 88 89 90 100 103 110 120 121"


@pytest.fixture
def archs(tmp_path, monkeypatch):
    """Asks setup.py, beside stand-ins for nvcc and nvidia-smi."""
    setup = runpy.run_path(Path(__file__).parents[1] / "setup.py")

    def archs(known, asked="", gpus="NVIDIA-SMI has failed", required=False):
        codes = "\n".join(f"sm_{each}" for each in known.split())
        for name, answer in {"nvcc": codes, "nvidia-smi": gpus}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\necho '{answer}'\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", asked)
        monkeypatch.setenv("NUMGUARD_CUDA", "1" if required else "")
        return setup["cuda_archs"](str(tmp_path / "nvcc"))

    return archs


def test_the_defaults_cover_blackwell_where_nvcc_can(archs, capsys):
    assert archs(CUDA_13) == archs(CUDA_13, "Common", gpus="8.9") == [75, 80, 90, 100, 120]
    assert archs(CUDA_12_1) == [75, 80, 90] and capsys.readouterr().err == ""


def test_with_a_gpu_it_builds_for_that_alone(archs, capsys):
    assert archs(CUDA_13, gpus="8.9\n8.9") == archs(CUDA_13, "native", gpus="8.9") == [89]
    assert archs(CUDA_13, "8.0", gpus="8.9") == [80]
    assert archs(CUDA_12_1, gpus="12.0") == [90]
    assert "does not know sm_120, so that GPU gets the code for sm_90" in capsys.readouterr().err


@pytest.mark.parametrize(
    "asked",
    [
        "7.0 7.5;8.6+PTX", "9.0a;9.0a+PTX", "Volta;Turing", "Ampere", "Ampere+Tegra Ada", "Hopper",
        "Volta+Tegra", "Pascal;8.0", "Kepler+Tesla;Maxwell+Tegra;7.5", "Blackwell",
        "Blackwell+Tegra", "10.0a;12.0a",
    ],
)  # fmt: skip
def test_the_list_means_what_it_does_to_torch(archs, asked):
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    ours = archs(f"{CUDA_12_1} {CUDA_13}", asked)
    try:
        flags = _get_cuda_arch_flags()
    except ValueError:
        pytest.skip("this torch does not know that GPU")
    theirs = {int(flag.rpartition("_")[2].rstrip("a")) for flag in flags}
    assert set(ours) == {arch for arch in theirs if arch >= 70}


def test_an_architecture_that_nvcc_has_dropped_is_left_out_with_a_notice(archs, capsys):
    assert archs(CUDA_13, "6.1;7.0;8.0") == [80]
    first, second = capsys.readouterr().err.splitlines()
    assert "sm_61 is left out" in first and "sm_70 is left out" in second and "CUDA 12" in second
    assert archs(CUDA_13, gpus="7.0") == []
    with pytest.raises(SystemExit, match="no architecture is left"):
        archs(CUDA_13, "7.0", required=True)
    with pytest.raises(SystemExit, match="has 'sm_80'; write it like"):
        archs(CUDA_13, "sm_80")


@pytest.mark.parametrize(
    ("error", "capability", "words", "rebuilds_as_is"),
    [
        ("the provided PTX was compiled with an unsupported toolchain.", (12, 0), "too old", False),
        ("no kernel image is available", (7, 0), "CUDA 13.0.88 has dropped this GPU", False),
        ("no kernel image is available", (6, 1), "7.0 or later", False),
        ("no kernel image is available", (8, 0), "no kernel image", True),
    ],
)
def test_the_same_rebuild_is_advised_only_if_it_can_help(error, capability, words, rebuilds_as_is):
    advice = rebuilding.for_gpu(error, "13.0.88", capability)
    assert words in advice and (rebuilding.REBUILD in advice) == rebuilds_as_is


def test_a_driver_that_is_too_old_is_named():
    """With no driver at all, the real runtime says the same."""
    if not ng.build_info()["cuda_archs"] or Path("/proc/driver/nvidia").exists():
        assert os.environ.get("NUMGUARD_CUDA") != "1" or ng.build_info()["cuda_archs"]
        pytest.skip("needs a CUDA build on a machine without a driver")
    module = gateway.extension
    facts = {"CUDA_ARCHS": module.CUDA_ARCHS, "CUDA_VERSION": module.CUDA_VERSION}
    kernels = gateway.Kernels(types.SimpleNamespace(bind=lambda _: None, **facts))
    kernels.prepare, kernels.capability = module.cuda_prepare, lambda _: (9, 0)
    with pytest.warns(ng.NumguardWarning, match=r"driver is too old for CUDA 1\d\.") as caught:
        assert not kernels.open(0)
    assert rebuilding.REBUILD not in str(caught[0].message) and not torch.cuda.is_initialized()
