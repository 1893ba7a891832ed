"""The private torch APIs that the training guards need, each behind one name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, but without importing the compiler until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def modules_with_buffers(model: nn.Module) -> list[nn.Module]:
    """Several times faster than `model.modules()`, which spells out every name as it goes."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for _, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [module for module in modules if len(module._buffers)]


def own_buffers(module: nn.Module) -> Any:
    """The module's own table of buffers, which can be written and includes those that are None."""
    return module._buffers


def write_count(tensor: Tensor) -> int:
    """Rises with each in-place op. Batch norm's updates do not count, nor writes to `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def is_fused(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernel can unscale gradients, and skip on a flag on the device."""
    # The attribute is set at construction, but loading a state_dict can change the groups.
    return getattr(optimizer, "_step_supports_amp_scaling", False) and all(
        group.get("fused") for group in optimizer.param_groups
    )


@contextlib.contextmanager
def fused_inputs(optimizer: Optimizer, skip: Tensor | None, scale: Tensor | None) -> Iterator[None]:
    """A fused step in this block divides gradients by `scale`, and does nothing if `skip` is 1."""
    vars(optimizer).update(found_inf=skip, grad_scale=scale)
    try:
        yield
    finally:
        del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]


def scale_tensor(scaler: GradScaler) -> Tensor | None:
    """The live loss scale, or None until the scaler has scaled something."""
    return scaler._scale


def growth_tracker(scaler: GradScaler) -> Tensor:
    """The live count of good steps since the scale last changed."""
    assert scaler._growth_tracker is not None
    return scaler._growth_tracker


def update_scale_(scaler: GradScaler, scale: Tensor, tracker: Tensor, overflow: Tensor) -> None:
    """Apply the scaler's own rule for growing and backing off to `scale` and `tracker`."""
    torch._amp_update_scale_(
        scale,
        tracker,
        overflow,
        scaler.get_growth_factor(),
        scaler.get_backoff_factor(),
        scaler.get_growth_interval(),
    )


def unscale_findings(scaler: GradScaler, optimizer: Optimizer) -> list[Tensor] | None:
    """The `found_inf` flags of this step's `scaler.unscale_(optimizer)`, or None if none ran."""
    record = scaler._per_optimizer_states.get(id(optimizer))
    if record is None or record["stage"] is OptState.READY:
        return None
    return list(record["found_inf_per_device"].values())


def end_scaler_step(scaler: GradScaler) -> None:
    """Forget which optimizers were unscaled, as `scaler.update()` does."""
    scaler._per_optimizer_states.clear()
