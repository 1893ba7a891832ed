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
DEFAULT_ARCHS = [75, 80, 90, 100, 120]
OLDEST_ARCH = 70  # older GPUs lack 16-bit atomics, and take the plain-torch path
NAMED_ARCHS = {
    "Kepler+Tesla": "3.7", "Kepler": "3.5", "Maxwell+Tegra": "5.3", "Maxwell": "5.0 5.2",
    "Pascal": "6.0 6.1", "Volta+Tegra": "7.2", "Volta": "7.0", "Turing": "7.5",
    "Ampere+Tegra": "8.7", "Ampere": "8.0 8.6", "Ada": "8.9", "Hopper": "9.0",
    "Blackwell+Tegra": "11.0", "Blackwell": "10.0 10.3 12.0 12.1",
}  # fmt: skip


def find_nvcc() -> str:
    """The compiler to use, or "" for a build without CUDA. It needs no GPU."""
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


def parse_archs(text: str) -> set[int]:
    archs = set()
    for entry in text.replace(";", " ").split():
        name = entry.removesuffix("+PTX")  # PTX is always kept
        for number in NAMED_ARCHS.get(name, name).split() or [""]:
            match = re.fullmatch(r"(\d+)\.(\d)[af]?", number)
            if match is None:
                raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write it like '8.6;9.0+PTX'")
            archs.add(int(match[1] + match[2]))
    return archs


def present_archs() -> set[int]:
    """Those of this machine's GPUs."""
    tool = shutil.which("nvidia-smi")
    if tool is None:
        return set()
    query = [tool, "--query-gpu=compute_cap", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True).stdout
    return parse_archs(" ".join(re.findall(r"^\d+\.\d$", answer, re.MULTILINE)))


def cuda_archs(nvcc: str) -> list[int]:
    """What was asked for, or else the GPUs present, or else the defaults: as far as nvcc can."""
    listing = subprocess.check_output([nvcc, "--list-gpu-code"], text=True)
    known = {int(each) for each in re.findall(r"sm_(\d+)", listing) if int(each) >= OLDEST_ARCH}
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if text in ("", "native", "Auto"):
        wanted = present_archs()
    else:
        wanted = set() if text in ("All", "Common") else parse_archs(text)
    if not wanted:
        return [arch for arch in DEFAULT_ARCHS if arch in known]
    archs = wanted & known
    for arch in sorted(wanted - known):
        older = max((each for each in known if each < arch), default=None)
        if older is not None:
            archs.add(older)
            notice(f"{nvcc} does not know sm_{arch}, so that GPU gets the code for sm_{older}")
        elif arch < OLDEST_ARCH:
            notice(f"sm_{arch} is left out: the kernels need sm_{OLDEST_ARCH} or later")
        else:
            notice(f"sm_{arch} is left out: {nvcc} has dropped it, and CUDA 12 has it")
    if not archs and os.environ.get("NUMGUARD_CUDA") == "1":
        raise SystemExit("NUMGUARD_CUDA=1, but no architecture is left to compile for")
    return sorted(archs)


def notice(text: str) -> None:
    print(f"numguard: {text}", file=sys.stderr)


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
        archs = cuda_archs(nvcc) if nvcc else []
        settings = {
            "CMAKE_MAKE_PROGRAM": find_tool("ninja"),
            "Python_EXECUTABLE": sys.executable,
            "PYBIND11_INCLUDE": find_pybind11(),
            "NUMGUARD_NVCC": nvcc if archs else "",
            "NUMGUARD_CUDA_ARCHS": ";".join(map(str, archs)),
        }
        options = [f"-D{key}={value}" for key, value in settings.items()]
        subprocess.run([cmake, "-S", ROOT, "-B", folder, "-G", "Ninja", *options], check=True)
        jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
        subprocess.run([cmake, "--build", folder, "--parallel", jobs], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a process that has it loaded keeps the old file
        shutil.copy(folder / target.name, target)


if __name__ == "__main__":
    setup(ext_modules=[Extension("numguard._C", [])], cmdclass={"build_ext": BuildWithCMake})
