"""Streams, devices and autocast. The rest of the contract runs on CUDA through `device`."""

import subprocess
import sys

import pytest
import torch

import numguard as ng
from tests.ops.catalogue import CATALOGUE, each_op, faulty, healthy
from tests.ops.support import INF, assert_same_bits

each_narrow_float = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


def test_strict_reaches_autograds_own_thread(cuda_device):
    x, zero = healthy(device=cuda_device).requires_grad_(), torch.zeros(1, device=cuda_device)
    y = x * 2
    y.register_hook(lambda gradient: ng.safe_div(gradient, zero))
    with ng.strict(), pytest.raises(ng.NonFiniteError):
        y.sum().backward()


@each_narrow_float
def test_a_number_divides_through_its_reciprocal(cuda_device, dtype):
    """As in CUDA's torch, which takes it in float64 of the number as it was given."""
    x = torch.randn(500).to(cuda_device, dtype)
    for number in (torch.rand(100, dtype=torch.float64) * 10 + 0.01).tolist():
        assert_same_bits(ng.safe_div(x, number), (x.float() * torch.tensor(1 / number)).to(dtype))
    assert ng.safe_div(x, 0.0).eq(0).all() and ng.safe_div(x, INF).eq(0).all()


@each_narrow_float
@pytest.mark.hardware("the mock's torch divides as the CPU's does")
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


@each_op
def test_an_op_runs_on_its_tensors_gpu_and_leaves_the_current_one(mock_gpu, name):
    entry, found = CATALOGUE[name], []
    inputs = faulty(device="cuda:0")
    for gpu in (0, 1):
        x = inputs.to(gpu, copy=True).requires_grad_()
        with mock_gpu() as journal:
            value = entry.call(x, on_bad=entry.repair)
            value.sum().backward()
        assert {each.gpu for each in journal} == {gpu} and torch.cuda.current_device() == 0
        found.append((value.cpu(), x.grad.cpu(), ng.events(reset=True)))
    torch.testing.assert_close(found[0][:2], found[1][:2], equal_nan=True)
    assert found[0][2] == found[1][2] != {}


def test_the_context_survives_a_bad_index(cuda_device):
    table = torch.ones(4, 3, device=cuda_device)
    with pytest.raises(ng.IndexOutOfBoundsError):
        ng.safe_index_select(table, 0, torch.tensor([2**40], device=cuda_device))
    assert table.sum().item() == 12


@pytest.mark.parametrize(
    "name", ["div", "sqrt", "log", "acos", "asin", "pow", "atan2", "softmax", "norm"]
)
def test_autocast_gives_the_plain_ops_dtype(cuda_device, name):
    entry, x = CATALOGUE[name], healthy(device=cuda_device).half()
    with torch.autocast("cuda"):
        assert entry.call(x).dtype is entry.plain(x).dtype


def test_autocast_of_a_reciprocal_and_of_sampling(cuda_device):
    image = torch.rand(1, 2, 2, 2, device=cuda_device).half()
    with torch.autocast("cuda"):
        assert ng.safe_div(1.0, image).dtype is (1.0 / image).dtype
        assert ng.safe_div(image, 2.0).dtype is (image / 2.0).dtype
        plain = torch.nn.functional.grid_sample(image, image, align_corners=False)
        assert ng.safe_grid_sample(image, image).dtype is plain.dtype


def test_a_gradient_goes_back_through_autocast(cuda_device):
    x = healthy(device=cuda_device).half().requires_grad_()
    with torch.autocast("cuda"):
        logs = ng.safe_log(x)
    torch.testing.assert_close(torch.autograd.grad(logs.sum(), x)[0], 1 / x)


def test_importing_creates_no_context(cuda_device):
    code = "import numguard, torch; numguard.build_info(); numguard.events()\n"
    code += "assert not torch._C._cuda_hasPrimaryContext(0)"
    subprocess.run([sys.executable, "-c", code], check=True)
