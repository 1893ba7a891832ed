"""A healthy eager call is one native entry: little Python, and the kernel that it should run."""

import gc
import sys
import threading
import weakref
from pathlib import Path

import pytest
import torch

import numguard as ng
from numguard._torch import versions
from tests.ops.catalogue import CATALOGUE, each_op, faulty, healthy
from tests.ops.support import kernel_log

PACKAGE = str(Path(ng.__file__).parent)
# Each entry's op, and on a GPU the kernels of its forward and of its backward.
KERNELS = {
    "div": ("safe_div", ["broadcast"], ["broadcast"]),
    "sqrt": ("safe_sqrt", ["stream"], ["stream"]),
    "log": ("safe_log", ["stream"], ["stream"]),
    "acos": ("safe_acos", ["stream"], ["stream"]),
    "asin": ("safe_asin", ["stream"], ["stream"]),
    "pow": ("safe_pow", ["stream"], ["stream"]),
    "atan2": ("safe_atan2", ["stream"], ["stream"]),
    "exp": ("safe_exp", ["stream"], ["stream"]),
    "logit": ("safe_logit", ["stream"], ["stream"]),
    **{
        name: (f"safe_{name}", ["fixed rows"], ["fixed rows"])
        for name in CATALOGUE
        if name.startswith(("norm", "rotation", "nearest")) or "matrix" in name
    },
    **{
        name: (f"safe_{name}", ["short rows"], ["short rows"])
        for name in ("logsumexp", "var", "std")
    },
    **dict.fromkeys(("mean", "masked_mean"), ("safe_mean", ["short rows"], ["short rows"])),
    **{
        name: (f"safe_{name}", ["small matrices"], ["small matrices"])
        for name in ("inv", "solve", "cholesky", "svd", "eigh")
    },
    "large_inv": ("safe_inv", ["matrices"], ["matrices"]),
    "large_solve": ("safe_solve", ["matrices"], ["matrices"] * 2),
    "large_cholesky": ("safe_cholesky", ["matrices"], ["matrices"]),
    "large_svd": ("safe_svd", ["matrices"] * 2, ["couple", "matrices"]),
    "large_eigh": ("safe_eigh", ["matrices"] * 2, ["couple", "matrices"]),
    "unproject": ("safe_unproject", *[["fold limits", "single points"]] * 2),
    "softmax": ("safe_softmax", ["short rows"], ["short rows"]),
    "grid_sample": ("safe_grid_sample", ["sample"], ["memset", "sample"]),
    "project": ("safe_project", *[["fold limits", "single points"]] * 2),
    "index_select": ("safe_index_select", ["read"], ["memset", "write"]),
    "gather": ("safe_gather", ["read"], ["memset", "write"]),
    "index": ("safe_index", ["read"], ["memset", "write"]),
    "index_add_": ("safe_index_add_", ["write"], ["read"]),
    "scatter_amax": ("safe_scatter_", ["write"], ["write", "read", "write", "read"]),
    "scatter_mean": ("safe_scatter_", ["write", "write"], ["read"]),
    "to_index": ("to_index", ["stream"], []),
    "coordinates": ("CoordinateMap.gather", ["insert", "find", "read"], ["memset", "write"]),
}


def frames_of(run):
    """For each call into numguard, the Python functions that ran, wherever they are defined."""
    calls, depth = [], 0

    def watch(frame, event, _):
        nonlocal depth
        if event == "call" and (depth or frame.f_code.co_filename.startswith(PACKAGE)):
            if depth == 0:
                calls.append([])
            calls[-1].append(frame.f_code.co_name)
            depth += 1
        elif event == "return" and depth:
            depth -= 1

    run()  # the first call on a GPU opens it
    gc.disable()
    sys.setprofile(watch)
    try:
        run()
    finally:
        sys.setprofile(None)
        gc.enable()
    if not versions.has(versions.GRAPHS):  # where a wrapper first asks about the compiler
        calls = [each[2:] for each in calls]
    if versions.VERSION < (2, 5):  # where a loop stands in for one of torch's own functions
        calls = [[name for name in each if name != "_increment_each"] for each in calls]
    return [each for each in calls if each[0] != "__init__"]  # building a map is no op


@each_op
@pytest.mark.parametrize("mode", ["raise", "repair"])
@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.not_on("reference")
def test_a_healthy_call_passes_through_three_frames_at_most(device, name, mode, gradient):
    entry, x = CATALOGUE[name], healthy(device=device).requires_grad_(gradient)
    calls = frames_of(lambda: entry.call(x, on_bad=entry.repair if mode == "repair" else mode))
    assert calls and max(map(len, calls)) <= 3, calls


@each_op
@pytest.mark.not_on("reference")
def test_backward_runs_no_python(device, name):
    loss = CATALOGUE[name].call(healthy(device=device).requires_grad_()).sum()
    calls = frames_of(lambda: loss.backward(retain_graph=True))
    assert not calls or name == "scatter_amax", calls  # whose ties are shared out by torch's ops


@pytest.mark.not_on("reference")
def test_checks_pass_through_three_frames_at_most(device):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).to(device)
    model(torch.rand(4, 2, device=device)).sum().backward()
    parameters, x, index = (
        list(model.parameters()),
        healthy(device=device),
        torch.arange(3, device=device),
    )
    flag, table = torch.ones(1, device=device), ng.CoordinateMap(index[:, None])
    for call in [
        lambda: ng.check_finite_(x),
        lambda: ng.check_finite_(parameters, on_bad="report", found_inf=flag),
        lambda: ng.check_finite_([x], on_bad="fill", inv_scale=flag),
        lambda: ng.check_finite_({"a": [x, 0.5, "text"], "b": model}, on_bad="defer"),
        lambda: ng.check_finite_(model.state_dict()),
        lambda: ng.all_finite(parameters),
        lambda: ng.clip_grad_norm_(parameters, 0.1),
        lambda: ng.check_index(index, 3),
        lambda: table.lookup(index[:, None]),
        lambda: ng.safe_project(
            x, (500, 500.0), [320, 240], distortion=(0.1, 0, 0, 0), return_mask=True
        ),
        lambda: ng.safe_project(x, [[500, 0, 320], [0, 500, 240], [0, 0, 1]]),
        lambda: ng.safe_div(2, x.float(), return_mask=True, name="mine", overflow="saturate"),
        lambda: ng.safe_norm(x, 1),
        lambda: ng.safe_index_select(x, -1, index, on_bad="defer", fill=1.5),
    ]:
        (frames,) = frames_of(call)
        assert len(frames) <= 3, frames


def isa_of(backend):
    return "baseline" if backend in ("portable", "wide") else backend


@each_op
@pytest.mark.not_on("reference")
def test_the_kernels_really_run(device, backend, name):
    """Or every other test here could be testing the reference."""
    is_mended_natively = name != "large_cholesky"  # whose search for a jitter is torch's ops
    x = (faulty if is_mended_natively else healthy)(device=device).float().requires_grad_()
    entry = CATALOGUE[name]
    op, *on_gpu = KERNELS[name]
    with kernel_log() as forward:
        value = entry.call(x, on_bad=entry.repair)
    with kernel_log() as backward:
        value.backward(torch.ones_like(value))
    assert bool(ng.events()) == is_mended_natively and op in forward
    for log, expected in zip((forward, backward), on_gpu, strict=True):
        kernels = [each for each in log if not each.startswith(("safe_", op))]
        if backend in ("emulated", "cuda"):
            assert kernels == expected
        else:
            assert set(kernels) == ({isa_of(backend)} if expected else set())


@pytest.mark.not_on("reference")
def test_the_finite_kernels_really_run(device, backend):
    parameter = torch.nn.Parameter(torch.ones(3, device=device))
    parameter.grad = torch.ones(3, device=device)
    with kernel_log() as log:
        ng.check_finite_(parameter), ng.all_finite(parameter), ng.clip_grad_norm_(parameter, 1)
    if backend in ("emulated", "cuda"):
        kernels = ["scan"], ["memset", "scan"], ["sum tiles", "finish norm", "scan"]
    else:
        kernels = [[isa_of(backend)] * count for count in (1, 1, 2)]
    assert log == [
        "check_finite_",
        *kernels[0],
        "all_finite",
        *kernels[1],
        "clip_grad_norm_",
        *kernels[2],
    ]


@each_op
def test_a_graph_frees_its_tensors_with_no_collector(name):
    x = healthy().requires_grad_()
    gc.disable()
    try:
        value = CATALOGUE[name].call(inner := x * 1)
        alive = [weakref.ref(inner), weakref.ref(value)]
        del inner, value
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


@each_op
def test_no_reference_is_lost_or_leaked(name):
    entry, x, label = CATALOGUE[name], faulty().requires_grad_(), "".join(["la", "bel"])

    def counts_after_a_call():
        entry.call(x, on_bad=entry.repair, name=label).sum().backward()
        with pytest.raises(ng.NumguardError):
            entry.call(x, on_bad="raise", name=label)
        gc.collect()
        return sys.getrefcount(x), sys.getrefcount(label)

    assert counts_after_a_call() == counts_after_a_call() == counts_after_a_call()


def test_backward_sees_an_input_that_changed_but_not_a_list(device):
    x, focal = healthy(device=device).requires_grad_(), [2.0, 3.0]
    expected = torch.autograd.grad(ng.safe_project(x, focal, (0, 0)).sum(), x)
    value = ng.safe_project(inner := x * 1, focal, (0, 0))
    focal[0] = 100.0
    torch.testing.assert_close(torch.autograd.grad(value.sum(), x, retain_graph=True), expected)
    inner.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        value.sum().backward()


@each_op
def test_a_result_may_be_changed_in_place(name):
    entry, x = CATALOGUE[name], healthy().requires_grad_()
    ours, plain = entry.call(x).mul_(2), entry.plain(x) * 2
    torch.testing.assert_close(
        *[torch.autograd.grad(each.square().sum(), x) for each in (ours, plain)]
    )


@each_op
def test_a_default_device_changes_nothing(name):
    entry, x = CATALOGUE[name], healthy()
    expected = entry.plain(x)
    with torch.device("meta"), kernel_log() as log:
        value = entry.call(x)
    torch.testing.assert_close(value, expected)
    assert KERNELS[name][0] in log


@pytest.mark.torch_from(2, 10)
def test_compiled_autograd_traces_an_eager_forward():
    x = faulty().requires_grad_()
    loss = lambda: ng.safe_normalize(ng.safe_div(ng.safe_index(x, torch.arange(6)), 2.0)).sum()  # noqa: E731
    (expected,) = torch.autograd.grad(loss(), x)
    total = loss()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: total.backward(), backend="eager")()
    torch.testing.assert_close(x.grad, expected)


def test_strict_reaches_a_thread_of_autograds():
    """Past 60 nested backward passes the engine takes a new thread, as it does for every GPU."""
    threads = []

    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            if ctx.depth == 0:
                threads.append(threading.get_ident())
                return ng.safe_div(gradient, 0.0), None
            with torch.enable_grad():
                Nested.apply(torch.ones((), requires_grad=True), ctx.depth - 1).backward()
            return gradient, None

    def run():
        Nested.apply(torch.ones((), requires_grad=True), 70).backward()

    with ng.strict(), pytest.raises(ng.NonFiniteError):
        run()
    run()
    assert threading.get_ident() not in threads and ng.events() == {
        ("safe_div", "zero_denominator"): 1
    }
