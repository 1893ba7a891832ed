"""Small models, batches and training loops for the training tests."""

import copy
import math

import torch
from torch import nn

import numguard


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def kind():
    """Of the device on which the test makes its tensors."""
    return torch.get_default_device().type


def make_batch(index, device=None):
    generator = torch.Generator().manual_seed(index)
    return tuple(
        torch.randn(6, width, generator=generator, device="cpu").to(device or kind())
        for width in (5, 2)
    )


def backward(model, index, poison=None, scaler=None):
    """One forward and backward pass of `make_model`, with a fault of the given kind."""
    layers = getattr(model, "module", model)
    device = layers[0].weight.device
    inputs, targets = make_batch(index, device)
    if poison == "input":
        inputs[2, 3] = math.nan
    with torch.autocast(device.type, torch.float16, enabled=scaler is not None):
        outputs = model(inputs)
    loss = nn.functional.mse_loss(outputs.float(), targets)
    if poison == "loss":
        loss = loss + math.inf  # leaves every gradient finite
    (loss if scaler is None else scaler.scale(loss)).backward()
    if poison == "gradient":
        local(layers[3].weight.grad)[0, 4] = math.inf
    if poison == "buffer":
        layers[1].running_var[5] = math.nan
    return loss


def guarded_step(guard, index, poison=None, scaler=None):
    guard.model.zero_grad()
    return guard.step(backward(guard.model, index, poison, scaler))


def plain_step(model, optimizer, index, scaler=None):
    model.zero_grad()
    backward(model, index, scaler=scaler)
    if scaler is None:
        optimizer.step()
    else:
        scaler.step(optimizer)
        scaler.update()


def make_guard(optimizer=torch.optim.Adam, fused=None, **options):
    model = make_model()
    options.setdefault("defer", False)  # which a GPU would otherwise choose by itself
    return numguard.StepGuard(model, optimizer(model.parameters(), lr=0.01, fused=fused), **options)


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def snapshot(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def assert_identical(actual, expected, place="state"):
    """Equal in structure, dtype and every element."""
    if isinstance(expected, torch.Tensor):
        actual, expected = local(actual).to_dense(), local(expected).to_dense()
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{place}: {text}"
        )
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), place
        for key in expected:
            assert_identical(actual[key], expected[key], f"{place}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), place
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_identical(*pair, f"{place}[{index}]")
    else:
        assert actual == expected, place
