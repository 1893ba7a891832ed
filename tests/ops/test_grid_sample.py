import pytest
import torch
from torch.nn.functional import grid_sample

import numguard as ng
from tests.ops.support import NAN, assert_same_bits, each_float, layouts, leaf, random_bits

each_padding = pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
each_mode = pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])


@each_padding
@each_mode
def test_a_nan_coordinate_samples_zero_and_spares_the_rest(device, backend, mode, padding):
    image, grid = leaf(torch.randn(2, 3, 5, 6), device), leaf(torch.randn(2, 4, 4, 2), device)
    plain = grid_sample(image, grid, mode, padding, True)
    value = ng.safe_grid_sample(image, grid, mode, padding, True)
    if backend in ("emulated", "cuda"):  # a GPU runs numguard's own arithmetic
        torch.testing.assert_close(value, plain)
    else:
        assert_same_bits(value, plain)
    poison = torch.zeros_like(grid)
    poison[1, 2, 3, 0] = NAN
    poisoned, mask = ng.safe_grid_sample(
        image, grid + poison, mode, padding, True, return_mask=True
    )
    assert (~mask).sum() == 3 and torch.equal(poisoned, value * mask)
    assert ng.events() == {("safe_grid_sample", "nonfinite_input"): 3}
    for ours, theirs in ((value, plain), (poisoned, plain * mask)):
        expected = torch.autograd.grad(theirs.sum(), (image, grid), retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(ours.sum(), (image, grid)), expected)


@each_float
@each_padding
@pytest.mark.parametrize(
    ("mode", "dims"), [("bilinear", 2), ("bicubic", 2), ("nearest", 2), ("bilinear", 3)]
)
@pytest.mark.each_isa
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


@each_float
@each_padding
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(
    ("mode", "dims"),
    [("bilinear", 2), ("bicubic", 2), ("nearest", 2), ("bilinear", 3), ("nearest", 3)],
)
def test_values_and_gradients_equal_torch(device, dtype, mode, dims, padding, corners):
    shape = (2, 5, *[1, 4, 7][-dims:])
    start, places = (
        torch.randn(shape).to(dtype),
        (torch.randn(2, *[6] * dims, dims) * 1.5).to(dtype),
    )
    wide = [leaf(each, "cpu", torch.float64) for each in (start, places)]
    plain = grid_sample(*wide, mode, padding, corners)
    incoming = torch.randn(plain.shape).to(dtype)
    exact = [plain, *torch.autograd.grad(plain, wide, incoming.double())]
    for image, grid in list(
        zip(layouts(start.to(device)), layouts(places.to(device)), strict=True)
    )[::2]:
        inputs = [each.detach().requires_grad_() for each in (image, grid)]
        value = ng.safe_grid_sample(*inputs, mode, padding, corners, on_bad="raise")
        for actual, expected in zip(
            [value, *torch.autograd.grad(value, inputs, incoming.to(device))], exact, strict=True
        ):
            slack = torch.finfo(dtype).eps * (8 if dtype.itemsize == 2 else 64)
            torch.testing.assert_close(
                actual.cpu().double(), expected, rtol=0, atol=slack * expected.abs().max().item()
            )


def test_a_pixels_gradient_saturates_but_an_incoming_nan_passes(device):
    image, grid = leaf(torch.ones(1, 1, 1, 2), device), torch.zeros(1, 1, 5, 2, device=device)
    grid[..., :4, 0] = -1
    grid[..., 4, 0] = 1
    value = ng.safe_grid_sample(image, grid, "nearest", align_corners=True)
    (gradient,) = torch.autograd.grad(
        value, image, torch.full_like(value, -2e38), retain_graph=True
    )
    assert gradient.flatten().tolist() == pytest.approx([torch.finfo().min, -2e38])
    assert ng.events()["safe_grid_sample", "saturated_gradient"] > 0
    assert torch.autograd.grad(value, image, torch.full_like(value, NAN))[0].isnan().all()


@pytest.mark.parametrize("corners", [False, True])
def test_a_far_coordinate_is_reflected_exactly(device, corners):
    image = torch.rand(1, 2, 3, 4, dtype=torch.float64, device=device)
    near = (torch.randint(-64, 64, (1, 5, 5, 2)) / 16 + 1 / 32).to(image)
    results = []
    for grid in near, near + 2**40, near - 2**26:
        value = ng.safe_grid_sample(image, grid.requires_grad_(), "bilinear", "reflection", corners)
        results.append([value, *torch.autograd.grad(value.sum(), grid)])
    torch.testing.assert_close(results[1:], results[:1] * 2)
