"""What only a real GPU can show. The rest of the contract runs there through `device`."""

import contextlib
import subprocess
import sys

import pytest
import torch

import numguard as ng
from tests.ops.catalogue import CATALOGUE, each_op, faulty, healthy

# Building a map waits, to refuse duplicates.
NO_WAIT = [name for name in CATALOGUE if name != "coordinates"]


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", NO_WAIT)
def test_repairing_never_waits(cuda_device, name):
    entry, x = CATALOGUE[name], faulty(device=cuda_device).requires_grad_()
    with no_sync():
        entry.call(x, on_bad=entry.repair).sum().backward()
    assert ng.events()


def test_checks_lookups_and_host_cameras_never_wait(cuda_device):
    x, flag = faulty(device=cuda_device), torch.zeros(1, device=cuda_device)
    parameter, coords = torch.nn.Parameter(x.clone()), torch.arange(6, device=cuda_device)[:, None]
    parameter.grad, table = healthy(device=cuda_device), ng.CoordinateMap(coords)
    with no_sync():
        report = ng.check_finite_({"x": x}, on_bad="report", found_inf=flag, inv_scale=flag + 1)
        finite = ng.all_finite([x])
        ng.clip_grad_norm_(parameter, 1.0)
        table.gather(x, coords + 1, "fill")
        ng.safe_project(x, (500, 500), (320, 240))
    assert (report.ok, finite.item(), flag.item()) == (False, False, 1)


@each_op
def test_a_side_stream_is_followed(cuda_device, name):
    entry, source = CATALOGUE[name], healthy(device=cuda_device)
    x, stream = torch.full_like(source, torch.nan), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would now read the NaN
        value = entry.call(x.copy_(source), on_bad=entry.repair)
        report = ng.check_finite_(x, on_bad="report")
    assert report.ok
    torch.testing.assert_close(value, entry.plain(source))


@pytest.mark.parametrize("name", NO_WAIT)
def test_a_graph_replays_on_new_data_and_counts(cuda_device, name):
    entry, x, bad = CATALOGUE[name], healthy(device=cuda_device), faulty(device=cuda_device)
    expected, counted = entry.call(bad, on_bad=entry.repair), ng.events(reset=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value, finite = entry.call(x, on_bad=entry.repair), ng.all_finite([x] * 100)
    x.copy_(bad)
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(value, expected)
        assert not finite and ng.events(reset=True) == counted


def test_raising_cannot_be_captured(cuda_device):
    x = healthy(device=cuda_device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        for call in (lambda: ng.safe_sqrt(x, on_bad="raise"), lambda: ng.check_finite_(x)):
            with pytest.raises(RuntimeError, match="cannot capture"):
                call()
        x.add_(1)


def test_the_context_survives_a_bad_index(cuda_device):
    table = torch.ones(4, 3, device=cuda_device)
    with pytest.raises(ng.IndexOutOfBoundsError):
        ng.safe_index_select(table, 0, torch.tensor([2**40], device=cuda_device))
    assert table.sum().item() == 12


@each_op
def test_autocast_gives_the_plain_ops_dtype(cuda_device, name):
    if name not in ("div", "sqrt", "log", "acos", "asin", "pow", "atan2", "softmax", "norm"):
        pytest.skip("the plain version is a formula, not one op")
    entry, x = CATALOGUE[name], healthy(device=cuda_device).half()
    with torch.autocast("cuda"):
        assert entry.call(x).dtype is entry.plain(x).dtype


def test_importing_creates_no_context(cuda_device):
    code = "import numguard, torch; numguard.build_info(); numguard.events()\n"
    code += "assert not torch._C._cuda_hasPrimaryContext(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
