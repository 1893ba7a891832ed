"""Plugs the mock's ops and kernels in. `import torch` calls it, by the entry point in site/."""

import contextlib
import ctypes
import functools
import importlib.machinery
import os
import sys

import torch

from tests.native import FOLDER

BUILD = FOLDER / "mocked"
# These launch nothing, or only copy.
LEFT_ALONE = {"_local_scalar_dense", "empty", "empty_strided", "resize_", "set_", "record_stream"}
LEFT_ALONE |= {f"_to_sparse{layout}" for layout in ("", "_csr", "_csc", "_bsr", "_bsc")}
# These have no CUDA kernel of their own, but launch one.
ALSO_REPLACED = ["copy_", "convolution", "convolution_backward"]
# These wait after a call of cuSOLVER, where a rehearsal ends.
WAITING = {"_linalg_svd", "_linalg_eigh", "linalg_eig", "linalg_lstsq"}
# The sparse ones that launch kernels. They go through the host, and so wait.
SPARSE = ["_coalesce", "add.out", "mul.out", "index_select", "sparse_mask", "addmm"]

library = torch.library.Library("aten", "IMPL")


class ExtensionFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "numguard._C":
            return importlib.machinery.PathFinder.find_spec(name, [str(BUILD)])


def through_host(op, *args, out=None, **kwargs):
    gpu = next(each.device for each in args if getattr(each, "is_cuda", False))
    result = op(*(each.cpu() if hasattr(each, "cpu") else each for each in args), **kwargs).to(gpu)
    return result if out is None else out.resize_as_(result).copy_(result)


def rms_norm_backward(gradient, x, shape, inverse, weight, wanted):
    """The CPU has no such kernel."""
    dims, unit = list(range(-len(shape), 0)), x * inverse
    by_unit = gradient if weight is None else gradient * weight
    by_x = (by_unit - unit * (by_unit * unit).mean(dims, keepdim=True)) * inverse
    by_weight = (gradient * unit).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return by_x.to(x.dtype), by_weight


def histogram(x, *options):
    """The CPU's kernel takes no integers, and mixtures of experts count their tokens with it."""
    numbers = x if x.is_floating_point() else x.double()
    return torch.histc(numbers, *options, out=numbers.new_empty(0)).to(x.dtype)


@contextlib.contextmanager
def quietly():
    """The dispatcher says once that a kernel is overridden, and no Python filter reaches that."""
    with open(os.devnull, "w") as nowhere, os.fdopen(os.dup(2)) as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def plug_in():
    replace = ctypes.CDLL(BUILD / "libmock_ops.so").mock_gpu_replace
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = [each.removeprefix("aten::") for each in registered if each.startswith("aten::")]
    with quietly():
        for name, _, overload in (each.partition(".") for each in names + ALSO_REPLACED):
            if name not in LEFT_ALONE:
                replace(f"aten::{name}".encode(), overload.encode(), name in WAITING)
        for name in SPARSE:
            op = getattr(torch.ops.aten, name.removesuffix(".out"))
            library.impl(name, functools.partial(through_host, op), "SparseCUDA")
        # The CPU's kernel reads a buffer that CUDA's forward leaves empty.
        library.impl("log_sigmoid_backward", lambda grad, x, _: grad * (-x).sigmoid(), "CUDA")
        library.impl("_fused_rms_norm_backward", rms_norm_backward, "CUDA")
        library.impl("histc", histogram, "CUDA")
    # Kernels that are compiled at run time, or that the CPU has no match for.
    torch._C._jit_override_can_fuse_on_gpu(False)
    torch._C._set_cudnn_enabled(False)
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch._C, f"_set_sdp_use_{kind}")(False)
    sys.meta_path.insert(0, ExtensionFinder)
