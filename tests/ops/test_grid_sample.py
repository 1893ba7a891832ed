import pytest
import torch
from torch.nn.functional import affine_grid, grid_sample

import numguard as ng
from numguard.reference.grid_sample import grid_sample as reference
from tests.ops.support import (
    INF,
    NAN,
    assert_near,
    assert_same_bits,
    each_float,
    layouts,
    leaf,
    random_bits,
    reasons,
)

each_padding = pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
each_mode = pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])


@each_padding
@each_mode
def test_a_nan_coordinate_samples_zero_and_spares_the_rest(device, backend, mode, padding):
    image, grid = leaf(torch.randn(2, 3, 5, 6), device), leaf(torch.randn(2, 4, 4, 2), device)
    plain = grid_sample(image, grid, mode, padding, True)
    value = ng.safe_grid_sample(image, grid, mode, padding, True)
    if backend == "reference" or mode == "nearest":
        assert_same_bits(value, plain)
    else:  # the kernels run numguard's own arithmetic
        torch.testing.assert_close(value, plain)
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


def turned(images, height, width, scale):
    """A smooth grid, whose corners lie outside the image if `scale` is near 1."""
    matrix = torch.tensor([[1, 0.1, 0.013], [-0.1, 1, 0.007]]) * scale
    return affine_grid(matrix.expand(images, 2, 3), [images, 1, height, width], False)


def channels_last(image):
    return image.movedim(1, -1).contiguous().movedim(-1, 1)


# The image and the grid. They have whole and partial packs, tiles, and slices of the channels.
SHAPES = {
    "smooth": lambda: (torch.randn(2, 4, 19, 37), turned(2, 9, 64, 0.95)),
    "enlarged": lambda: (torch.randn(1, 3, 6, 7), turned(1, 7, 45, 0.6)),
    "half outside": lambda: (torch.randn(1, 2, 21, 70), turned(1, 5, 96, 2.1)),
    "row of points": lambda: (torch.randn(2, 3, 5, 6), torch.randn(2, 1, 288, 2) / 2),
    "channels last": lambda: (channels_last(torch.randn(2, 37, 5, 6)), torch.randn(2, 3, 7, 2)),
    "many channels": lambda: (torch.randn(1, 131, 5, 6), torch.randn(1, 5, 7, 2) / 2),
    "one place each": lambda: (torch.randn(19, 2, 3, 4), torch.randn(19, 1, 1, 2) / 2),
    "one column": lambda: (torch.randn(1, 2, 5, 1), torch.randn(1, 4, 9, 2)),
    "shared image": lambda: (torch.randn(2, 4, 5).expand(3, -1, -1, -1), torch.randn(3, 3, 7, 2)),
    "volume": lambda: (channels_last(torch.randn(1, 17, 3, 4, 5)), torch.randn(1, 2, 3, 7, 3) / 2),
}


@each_float
@each_mode
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("spoilt", [False, True])
@pytest.mark.each_isa
@pytest.mark.each_value_once
def test_each_way_of_reading_equals_the_reference(device, dtype, mode, shape, spoilt):
    image, grid = (each.to(dtype) for each in SHAPES[shape]())
    mode = "bilinear" if (shape, mode) == ("volume", "bicubic") else mode
    if spoilt:  # the first pixel is what a kernel reads in place of one outside
        image = image.clone()
        image[-1, 0, -1], grid.view(-1)[5::23] = INF, NAN
        image[(slice(None), -1, *[0] * (image.ndim - 2))] = NAN
    wide = [leaf(each, "cpu", torch.float64) for each in (image, grid)]
    exact = reference(*wide, mode, "zeros", False)
    incoming = torch.where(exact.genuine, torch.randn(exact.value.shape), NAN).to(dtype)
    inputs = [each.to(device).detach().requires_grad_() for each in (image, grid)]
    value, mask = ng.safe_grid_sample(*inputs, mode, return_mask=True)
    assert torch.equal(mask.cpu(), exact.genuine)
    assert sum(reasons().values()) == (~mask).sum()
    assert_same_bits(ng.safe_grid_sample(*inputs, mode), value)
    expected = [exact.value, *torch.autograd.grad(exact.value, wide, incoming.double())]
    actual = [value, *torch.autograd.grad(value, inputs, incoming.to(device))]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 64))


@pytest.mark.parametrize("wanted", [[0], [1], [0, 1]], ids=str)
@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_gradients_of_a_call_that_threads_share(device, mode, images, wanted):
    inputs = [torch.randn(images, 9, 16, 16, device=device), turned(images, 20, 32, 0.9).to(device)]
    leaves = [inputs[k].requires_grad_() for k in wanted]
    value, plain = (
        ng.safe_grid_sample(*inputs, mode),
        grid_sample(*inputs, mode, align_corners=False),
    )
    incoming = torch.randn_like(value)
    actual, expected = (torch.autograd.grad(each, leaves, incoming) for each in (value, plain))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_near(ours, theirs, 1e-5)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.each_isa
def test_huge_gradients_saturate_only_their_own_channel(device, layout):
    image = layout(torch.ones(1, 19, 2, 2, device=device)).requires_grad_()
    value = ng.safe_grid_sample(image, torch.zeros(1, 1, 40, 2, device=device))
    incoming, expected = torch.ones_like(value), torch.full_like(image, 10)
    incoming[0, 4], expected[0, 4] = 1e38, torch.finfo().max
    incoming[0, 17, 0, 33], expected[0, 17] = 2.0**70, 2.0**68
    assert torch.equal(torch.autograd.grad(value, image, incoming)[0], expected)
    assert reasons()["saturated_gradient"] > 0


@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.each_isa
def test_an_incoming_nan_reaches_only_the_pixels_that_were_read(device, dtype, mode):
    image, grid = torch.randn(1, 2, 21, 70).to(dtype), turned(1, 5, 96, 2.1).to(dtype)
    incoming = torch.randn(1, 2, 5, 96).to(dtype)
    incoming[0, 1, :, 3::11] = NAN  # inside, at the edge, and far outside
    inputs = [leaf(each, device, dtype) for each in (image, grid)]
    ours = torch.autograd.grad(ng.safe_grid_sample(*inputs, mode), inputs, incoming.to(device))
    plain = grid_sample(image.requires_grad_(), grid, mode, align_corners=False)
    (theirs,) = torch.autograd.grad(plain, image, incoming)
    assert torch.equal(ours[0].isnan().cpu(), theirs.isnan())
    assert mode == "nearest" or ours[1][0, 2, 47].isnan().all()


@pytest.mark.parametrize("pixel", [0, 17, 34])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.each_isa
def test_a_lone_nan_gets_no_gradient_as_the_nearest_pixel(device, dtype, pixel):
    image = torch.randn(3, 2, 5, 7)
    image[1, 1].view(-1)[pixel] = NAN
    grid = affine_grid(torch.eye(2, 3).expand(3, 2, 3), [3, 1, 20, 28], False)
    inputs = [leaf(each, device, dtype) for each in (image, grid)]
    value = ng.safe_grid_sample(*inputs, "nearest")
    by_image, by_grid = torch.autograd.grad(value, inputs, torch.ones_like(value))
    assert torch.equal(by_image.cpu(), image.isfinite().to(dtype) * 16) and not by_grid.any()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_flat_image_gives_the_grid_no_gradient(device, backend, mode):
    # The reference has torch's kernel, whose terms cancel only to rounding.
    image = torch.full((1, 3, 8, 8), 0.0 if backend == "reference" else 1e38, device=device)
    grid = leaf(torch.rand(1, 5, 7, 2) - 0.5, device)
    value = ng.safe_grid_sample(image, grid, mode, on_bad="raise")
    assert not torch.autograd.grad(value, grid, torch.rand_like(value))[0].any()


def test_the_first_fault_is_found_among_many_channels(device):
    image, grid = torch.ones(1, 70, 2, 2, device=device), torch.zeros(1, 3, 7, 2, device=device)
    image[0, 41, 0, 0], image[0, 69, 1, 1] = INF, NAN
    with pytest.raises(ng.NonFiniteError, match=r"42 of 1470(.|\n)*at \[0, 41, 0, 0\]"):
        ng.safe_grid_sample(image, grid, on_bad="raise")
