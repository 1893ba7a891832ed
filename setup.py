"""Builds the extension with CMake and Ninja. The metadata is in pyproject.toml."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
DEFAULT_ARCHS = "7.5 8.0 9.0"
NAMED_ARCHS = {"Turing": "7.5", "Ampere": "8.0", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0"}


def find_nvcc() -> str:
    """The compiler to use, or "" for a build without CUDA. Whether there is a GPU plays no part."""
    wanted = os.environ.get("NUMGUARD_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"NUMGUARD_CUDA must be 0 or 1, not {wanted!r}")
    home = os.environ.get("CUDA_HOME")
    places = [
        os.environ.get("CUDACXX"),
        home and f"{home}/bin/nvcc",
        "nvcc",
        "/usr/local/cuda/bin/nvcc",
    ]
    found = next(filter(None, (shutil.which(place) for place in places if place)), "")
    if wanted == "1" and not found:
        raise SystemExit("NUMGUARD_CUDA=1, but there is no nvcc on PATH or under CUDA_HOME")
    if wanted == "0" or not found:
        return ""
    release = re.search(r"release (\d+)", subprocess.check_output([found, "--version"], text=True))
    if release and int(release[1]) < 12:
        raise SystemExit(f"{found} is older than CUDA 12. Set CUDA_HOME, or NUMGUARD_CUDA=0.")
    return found


def cuda_archs() -> list[str]:
    archs = set()
    for entry in (
        (os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHS).replace(";", " ").split()
    ):
        name = entry.removesuffix("+PTX")  # PTX is always kept
        match = re.fullmatch(r"(\d+)\.(\d)[af]?", NAMED_ARCHS.get(name, name))
        if match is None:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it like '8.6;9.0+PTX'")
        if int(match[1]) >= 7:  # older GPUs lack 16-bit atomics, and take the plain-torch path
            archs.add(match[1] + match[2])
    if not archs:
        raise SystemExit("TORCH_CUDA_ARCH_LIST must name an architecture from 7.0 on")
    return sorted(archs, key=int)


def find_tool(name: str) -> str:
    """Also beside the interpreter, for a virtual environment that is not activated."""
    found = shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))
    if found is None:
        raise SystemExit(f"building numguard needs {name}: run `pip install {name}`")
    return found


def find_pybind11() -> Path:
    """Offline, the copy of its headers that torch ships will do."""
    for package in ("pybind11", "torch"):
        spec = importlib.util.find_spec(package)
        if spec is not None and spec.origin is not None:
            return Path(spec.origin).parent / "include"
    raise SystemExit("building numguard needs pybind11: run `pip install pybind11`")


class BuildWithCMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        if self.editable_mode:  # pip's folder is new each time, and this one makes rebuilds quick
            folder = ROOT / "build" / f"editable-{sys.implementation.cache_tag}"
        cmake, nvcc = find_tool("cmake"), find_nvcc()
        settings = {
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "PYBIND11_INCLUDE": find_pybind11(),
            "NUMGUARD_NVCC": nvcc,
            "NUMGUARD_CUDA_ARCHS": ";".join(cuda_archs()) if nvcc else "",
        }
        options = [f"-D{key}={value}" for key, value in settings.items()]
        subprocess.run([cmake, "-S", ROOT, "-B", folder, "-G", "Ninja", *options], check=True)
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        subprocess.run([cmake, "--build", folder, "--parallel", jobs], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a process that has it loaded keeps the old file
        shutil.copy(folder / target.name, target)


setup(ext_modules=[Extension("numguard._C", sources=[])], cmdclass={"build_ext": BuildWithCMake})
