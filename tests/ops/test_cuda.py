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


def test_what_is_on_the_host_never_waits(cuda_device):
    x, flag = healthy(device=cuda_device), torch.zeros(1, device=cuda_device)
    mixed, poses = [x, torch.tensor(torch.nan), 0.5], torch.eye(4).repeat(50_000, 1, 1)
    pinned, index = torch.eye(3).pin_memory(), torch.tensor([5, 0])
    with no_sync():
        finite = ng.all_finite(mixed)
        ng.check_finite_(mixed, on_bad="report", found_inf=flag)
        one, many = ng.safe_project(x, pinned), ng.safe_project(x[None], pose=poses)
        rows = ng.safe_index(x, index, on_bad="fill")
    pinned.zero_(), poses.zero_()
    assert (finite.item(), flag.item()) == (False, 1) and torch.equal(rows, x[index])
    torch.testing.assert_close(many, one.expand_as(many))
    torch.testing.assert_close(one, ng.safe_project(x))


def test_a_graph_defers_a_fault(cuda_device):
    table, index = healthy(device=cuda_device), torch.zeros(3, dtype=torch.long, device=cuda_device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ng.safe_index_select(table, 0, index, on_bad="defer")
        ng.check_finite_({"table": table}, on_bad="defer")
    for spoil, error, words in [
        (lambda: table[1].fill_(torch.inf), ng.NonFiniteError, "table"),
        (lambda: index[2].fill_(6), ng.IndexOutOfBoundsError, r"index 6 at position \[2\]"),
    ]:
        ng.raise_deferred()
        spoil(), graph.replay()
        with pytest.raises(error, match=words):
            ng.raise_deferred()


def test_strict_reaches_autograds_own_thread(cuda_device):
    x, zero = healthy(device=cuda_device).requires_grad_(), torch.zeros(1, device=cuda_device)
    y = x * 2
    y.register_hook(lambda gradient: ng.safe_div(gradient, zero))
    with ng.strict(), pytest.raises(ng.NonFiniteError):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dividing_by_a_number_gives_torchs_bits(cuda_device, dtype):
    x = torch.randn(4099, device=cuda_device).to(dtype)
    for number in (torch.rand(100, dtype=torch.float64) * 9 + 0.1).tolist():
        assert torch.equal(ng.safe_div(x, number), x / number), number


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


def test_autocast_of_a_reciprocal_and_of_sampling(cuda_device):
    image = torch.rand(1, 2, 2, 2, device=cuda_device).half()
    with torch.autocast("cuda"):
        assert ng.safe_div(1.0, image).dtype is (1.0 / image).dtype
        plain = torch.nn.functional.grid_sample(image, image, align_corners=False)
        assert ng.safe_grid_sample(image, image).dtype is plain.dtype


def test_importing_creates_no_context(cuda_device):
    code = "import numguard, torch; numguard.build_info(); numguard.events()\n"
    code += "assert not torch._C._cuda_hasPrimaryContext(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
