"""What to tell a user whose extension cannot run."""

from __future__ import annotations

_COMMAND = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in a numguard checkout"
REBUILD = (
    f"To rebuild, {_COMMAND}; for CUDA, with nvcc on PATH and TORCH_CUDA_ARCH_LIST naming your GPU."
)
# From CUDA's texts for a runtime, or PTX, that is newer than the driver.
_OLD_DRIVER = ("driver version is insufficient", "unsupported toolchain", "installed CUDA driver")


def for_gpu(error: str, toolkit: str, capability: tuple[int, int]) -> str:
    """Why kernels that were built with `toolkit` failed to load, and what will help."""
    if capability < (7, 0):
        return "its kernels need compute capability 7.0 or later."
    if any(words in error for words in _OLD_DRIVER):
        return (
            f"the NVIDIA driver is too old for CUDA {toolkit}, with which numguard was built, so "
            "rebuilding with that toolkit will not help. Update the driver. Or point CUDA_HOME at "
            f"a toolkit no newer than the CUDA version that nvidia-smi shows, and {_COMMAND}."
        )
    if capability < (7, 5) and not toolkit.startswith("12."):
        return f"CUDA {toolkit} has dropped this GPU. Point CUDA_HOME at CUDA 12, and {_COMMAND}."
    return f"its kernels cannot run there ({error}). {REBUILD}"
