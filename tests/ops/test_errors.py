"""An error names the first bad element in row-major order, and costs no copy of the tensor."""

import re
import subprocess
import sys

import pytest
import torch

import numguard as ng
from tests.ops.support import NAN, layouts

# Each meets a fault wherever its (N, M, 3) input is NaN, and counts so many leading dimensions.
CALLS = {
    "div": (lambda x: ng.safe_div(x, x.new_ones(x.shape[1], 1), on_bad="raise"), 3),
    "log": (lambda x: ng.safe_log(x, on_bad="raise"), 3),
    "to_index": (lambda x: ng.to_index(x, 2), 3),
    "normalize": (lambda x: ng.safe_normalize(x, on_bad="raise"), 2),
    "softmax": (lambda x: ng.safe_softmax(x, 2, on_bad="raise"), 2),
    "project": (lambda x: ng.safe_project(x, x.new_ones(len(x), 1), (0, 0), on_bad="raise"), 2),
    "gather": (lambda x: ng.safe_gather(x.new_ones(x.shape), 1, -x.isnan().long()), 3),
    "check_index": (lambda x: ng.check_index(x.isnan().int(), 1), 3),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("shape", [(3, 4001, 3), (700, 5, 3)])
def test_the_first_of_several_faults_in_every_layout(device, name, shape):
    call, dims = CALLS[name]
    for faults in (1, 40):
        start = torch.ones(shape)
        start.view(-1)[torch.randint(start.numel(), (faults,))] = NAN
        bad = start.isnan() if dims == 3 else start.isnan().any(2)
        for x in layouts(start.to(device)):
            with pytest.raises(
                ng.NumguardError, match=re.escape(str(bad.nonzero()[0].tolist()))
            ) as caught:
                call(x)
            assert f"{int(bad.sum())} of {bad.numel()} " in str(caught.value)


def test_a_long_row_and_a_sample(device):
    x = torch.ones(3, 70_000, device=device)
    x[1:, -1] = NAN
    with pytest.raises(
        ng.NonFiniteError, match=r"2 of 3 vectors(.|\n)*at \[1\]: x = \((1, ){8}...\)"
    ):
        ng.safe_norm(x, on_bad="raise")
    image, grid = torch.ones(2, 3, 4, 4, device=device), torch.zeros(2, 5, 6, 2, device=device)
    image[1, 2], grid[1, 4, 5, 1] = NAN, NAN
    with pytest.raises(
        ng.NonFiniteError, match=r"32 of 180(.|\n)*at \[1, 0, 4, 5\]: grid = \(0, nan\)"
    ):
        ng.safe_grid_sample(image, grid, on_bad="raise")


@pytest.mark.large
def test_an_error_takes_no_more_memory_than_a_healthy_call():
    code = """
import resource, warnings, torch, numguard as ng
warnings.simplefilter("ignore")
x = torch.rand(10_000_000, 3).add_(1)
index, out = torch.arange(len(x)), torch.zeros(len(x))
calls = [
    lambda **mode: ng.safe_div(1.0, x, **mode), lambda **mode: ng.safe_normalize(x, **mode),
    lambda **mode: ng.safe_project(x, pose=torch.eye(4), **mode),
    lambda **mode: ng.safe_index(x, index, **mode),
    lambda **mode: ng.safe_index_add_(out, 0, index, x[:, 0], **mode),
]
def peak():
    for call in calls:
        call(on_bad="warn")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
healthy = peak()
x[-1], index[-1] = 0, len(x)
print(peak() - healthy, len(ng.events()))"""
    extra, faults = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert faults == 5 and extra < 30_000_000  # a quarter of the tensor
