"""The private torch APIs that the training guards need, each behind one name."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function, *, recursive: bool = True) -> Function:
    """As `torch.compiler.disable`, but without importing the compiler until the first call."""
    # `functools.wraps` copies this from what the compiler has wrapped, and an old torch would then
    # call that in place of `function`.
    vars(function).pop("_torchdynamo_orig_callable", None)
    return cast(Function, torch._disable_dynamo(function, recursive=recursive))


def never_compiled_method(method: Any, recursive: bool = False) -> Callable[..., Any]:
    """torch sets attributes on it, which a bound method refuses, and an old one reads its code."""
    function = functools.partial(method)
    vars(function).update(__code__=method.__code__)
    return never_compiled(function, recursive=recursive)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Several times faster than `model.modules()`, which spells out every name as it goes."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for _, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def is_built(model: nn.Module) -> bool:
    """False while pickle has yet to fill in the model, or any module in it."""
    children = vars(model).get("_modules")
    return children is not None and all(
        each is None or is_built(each) for each in children.values()
    )


def own_buffers(module: nn.Module) -> Any:
    """The module's own table of buffers, which can be written and includes those that are None."""
    return module._buffers


def own_parameters(module: nn.Module) -> Any:
    """The module's own table of parameters, which includes those that are None."""
    return module._parameters


def is_gathered_on_use(parameter: Tensor) -> bool:
    """Whether FSDP or DeepSpeed gives the parameter its memory only while a layer runs."""
    return is_flat_shard(parameter) or "ds_id" in vars(parameter)


def member_tables(module: nn.Module) -> tuple[Any, Any]:
    """The dicts of its submodules and buffers. torch replaces one only after it has changed it."""
    return module._modules, module._buffers


def set_members(
    module: nn.Module, children: dict[str, nn.Module], parameters: dict[str, Tensor]
) -> None:
    """Replace all of them. Unlike `add_module`, it takes any name, and plain tensors."""
    module._modules.clear()
    module._modules.update(children)
    vars(module).update(_parameters=parameters)


class UnlistedHook:
    """Base of forward pre-hooks that copies, pickles and `torch.jit.script` do not see."""


def add_unlisted_pre_hook(
    module: nn.Module, hook: Any, with_kwargs: bool = False
) -> RemovableHandle:
    """A call reads the table's `items`, while TorchScript would compile all its `values`."""
    table = module._forward_pre_hooks

    def listed() -> dict[int, Any]:
        return {key: each for key, each in table.items() if not isinstance(each, UnlistedHook)}

    vars(table).update(
        values=lambda: listed().values(),
        __reduce_ex__=lambda _: (OrderedDict, (), None, None, iter(listed().items())),
    )
    flags = module._forward_pre_hooks_with_kwargs
    vars(flags)["__reduce_ex__"] = lambda _: (
        OrderedDict,
        ([(k, True) for k in listed() if k in flags],),
    )
    return module.register_forward_pre_hook(hook, prepend=True, with_kwargs=with_kwargs)


def has_joined(joinable: Any) -> bool:
    """Whether it is under `Join`, or ever has been."""
    return joinable is not None and bool(joinable._join_config.enable)


def collectives_by_group() -> dict[Any, int]:
    """How many each of this rank's process groups has issued."""
    groups: Any = torch.distributed.distributed_c10d._world.pg_map
    counted = (each for each in groups if each._get_backend_name() in ("gloo", "nccl", "undefined"))
    return {each: each._get_sequence_number_for_group() for each in counted}


def shared_store() -> Any:
    """The store of keys and values through which all ranks have met."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_flat_shard(parameter: Tensor) -> bool:
    """Whether it is a part of a model under the first FSDP, which has no `DTensor`."""
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def is_in_backward() -> bool:
    """Whether this thread is running a node of a backward pass, as a checkpoint's is."""
    return torch._C._current_graph_task_id() != -1


def write_count(tensor: Tensor) -> int:
    """Rises with each in-place op. Batch norm's updates do not count, nor writes to `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    """The same for all views of one storage, and for no other storage that is alive."""
    return tensor.untyped_storage()._cdata


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def largest_magnitudes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """One for each tensor, in few launches. None may be empty."""
    return list(torch._foreach_norm(list(tensors), torch.inf))


def is_fused(optimizer: Optimizer) -> bool:
    """Whether the optimizer's kernel can unscale gradients, and skip on a flag on the device."""
    # The attribute is set at construction, but loading a state_dict can change the groups.
    # A wrapper may show it too, but would not pass the flag on.
    return (
        getattr(optimizer, "_step_supports_amp_scaling", False)
        and innermost(optimizer) is optimizer
        and all(group.get("fused") for group in optimizer.param_groups)
    )


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside wrappers such as Accelerate's and Fabric's, or else itself."""
    inner = getattr(optimizer, "optimizer", None)
    return (
        innermost(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer
    )


def tell_accelerate(prepared: Any, skipped: bool) -> None:
    """Set a prepared optimizer's `step_was_skipped`, at which a prepared scheduler holds still."""
    prepared._is_overflow = skipped


def step_plainly(
    optimizer: Optimizer,
    step: Callable[[Optimizer], None],
    scaler: GradScaler | None = None,
    skip: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """Step, with `scaler` switched off, since a wrapper's own `scaler.step` would unscale again.

    A fused optimizer divides its gradients by `scale`, and does nothing if `skip` is 1.
    """
    has_inputs = skip is not None or scale is not None
    if has_inputs:
        vars(optimizer).update(found_inf=skip, grad_scale=scale)
    if scaler is not None:
        scaler._enabled = False
    try:
        step(optimizer)
    finally:
        if scaler is not None:
            scaler._enabled = True
        if has_inputs:
            del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]


def scale_tensor(scaler: GradScaler) -> Tensor | None:
    """The live loss scale, or None until the scaler has scaled something."""
    return scaler._scale


@contextlib.contextmanager
def at_scale(scaler: GradScaler, scale: Tensor) -> Iterator[None]:
    """For the length of a block, the scaler has another scale."""
    live, scaler._scale = scaler._scale, scale
    try:
        yield
    finally:
        scaler._scale = live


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
    records = scaler._per_optimizer_states
    record = records.get(id(optimizer)) or records.get(id(innermost(optimizer)))
    if record is None or record["stage"] is OptState.READY:
        return None
    return list(record["found_inf_per_device"].values())


def note_scaler_step(scaler: GradScaler, optimizer: Optimizer, found_inf: Tensor) -> None:
    """Leave what `scaler.step(optimizer)` would, for `scaler.update()` to act on."""
    scaler._per_optimizer_states[id(optimizer)].update(
        stage=OptState.STEPPED, found_inf_per_device={found_inf.device: found_inf}
    )


def has_scaler_stepped(scaler: GradScaler) -> bool:
    """Whether any optimizer has, since the last `scaler.update()`."""
    return any(each["stage"] is OptState.STEPPED for each in scaler._per_optimizer_states.values())


def end_scaler_step(scaler: GradScaler) -> None:
    """Forget which optimizers were unscaled, as `scaler.update()` does."""
    scaler._per_optimizer_states.clear()


def is_in_lightning_fit(module: nn.Module) -> bool:
    trainer = vars(module).get("_trainer")
    return hasattr(trainer, "_logger_connector") and bool(getattr(trainer, "training", False))


def logger_connector(trainer: Any) -> Any:
    """Lightning tells it when a batch starts and ends, and when an epoch's end is reached."""
    return trainer._logger_connector


def callback_metrics(trainer: Any) -> dict[str, Tensor]:
    """The dict behind `trainer.callback_metrics`, as it was at the last update."""
    return trainer._logger_connector._callback_metrics


def training_results(trainer: Any) -> Any:
    """A dict with a torchmetrics `Metric` for each name that `self.log` was given in training."""
    return trainer.fit_loop.epoch_loop._results


# Beside its states, a torchmetrics `Metric` has these attributes.
UPDATE_COUNT, STEP_VALUE, COMPUTED_VALUE = "_update_count", "_forward_cache", "_computed"


def metric_defaults(metric: Any) -> dict[str, Any]:
    """The first value of each state of a torchmetrics `Metric`: a tensor, or an empty list."""
    return metric._defaults


# transformers' `Trainer` calls it with its sum of losses and the gradient norm.
AFTER_TRAINER_STEP = "_maybe_log_save_evaluate"


def forget_trainer_step(trainer: Any) -> None:
    """Have transformers' `Trainer` average its next logged loss over one step less."""
    trainer._globalstep_last_logged += 1


def add_to_trainer_loss(trainer: Any, amount: float) -> float:
    """To the sum of all losses that transformers' `Trainer` has logged, which is returned."""
    trainer._total_loss_scalar += amount
    return float(trainer._total_loss_scalar)


def hide_overflow(prepared: Any) -> None:
    """Leave Accelerate and torch's schedulers believing that the optimizer has stepped."""
    tell_accelerate(prepared, False)
    for each in prepared, innermost(prepared):
        vars(each)["_opt_called"] = True
