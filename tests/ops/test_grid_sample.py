import pytest
import torch
from torch.nn.functional import grid_sample

import numguard as ng
from tests.ops.support import NAN, assert_same_bits, each_float, leaf, random_bits

each_padding = pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
each_mode = pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])


@each_padding
@each_mode
def test_a_nan_coordinate_samples_zero_and_spares_the_rest(device, mode, padding):
    image, grid = leaf(torch.randn(2, 3, 5, 6), device), leaf(torch.randn(2, 4, 4, 2), device)
    plain = grid_sample(image, grid, mode, padding, True)
    value = ng.safe_grid_sample(image, grid, mode, padding, True)
    assert_same_bits(value, plain)
    poison = torch.zeros_like(grid)
    poison[1, 2, 3, 0] = NAN
    poisoned, mask = ng.safe_grid_sample(
        image, grid + poison, mode, padding, True, return_mask=True
    )
    assert (~mask).sum() == 3 and torch.equal(poisoned, plain * mask)
    assert ng.events() == {("safe_grid_sample", "nonfinite_input"): 3}
    for ours, theirs in ((value, plain), (poisoned, plain * mask)):
        expected = torch.autograd.grad(theirs.sum(), (image, grid), retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(ours.sum(), (image, grid)), expected)


@each_float
@each_padding
@pytest.mark.parametrize(
    ("mode", "dims"), [("bilinear", 2), ("bicubic", 2), ("nearest", 2), ("bilinear", 3)]
)
def test_random_bits_stay_finite(device, dtype, mode, dims, padding):
    image = leaf(random_bits((1, 2, *[4] * dims), dtype), device, dtype)
    grid = leaf(random_bits((1, *[9] * dims, dims), dtype), device, dtype)
    value = ng.safe_grid_sample(image, grid, mode, padding)
    value.sum().backward()
    assert value.isfinite().all()
    for gradient in (image.grad, grid.grad):
        assert not gradient.isnan().any() if dtype is torch.float16 else gradient.isfinite().all()


def test_a_nan_pixel_spoils_only_its_own_samples(device):
    image = torch.ones(1, 1, 2, 4, device=device)
    image[..., 0] = NAN
    grid = torch.tensor([[[[-0.9, 0], [0.5, 0]]]], device=device)
    assert ng.safe_grid_sample(image, grid, align_corners=True).flatten().tolist() == [0, 1]
