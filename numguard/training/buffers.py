"""Checking a model's buffers at each step, and taking back what a bad batch wrote to them."""

from __future__ import annotations

import logging
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from numguard._core.arrays import dense_values
from numguard._torch import for_training as internals
from numguard._torch.for_ops import is_dtensor
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state.names import NamePatterns, listing
from numguard.reference.finite import is_mask

logger = logging.getLogger("numguard")

_NEVER_MASKS = ("running_mean", "running_var")


@dataclass(eq=False)
class _Buffer:
    module: nn.Module
    key: str
    name: str
    live: Any = None  # what the module holds now
    values: Tensor | None = None  # where `live` keeps its numbers, if they can be copied
    good: Tensor | None = None  # a copy of them after the last good step
    was_none: bool = False  # whether the module held None after the last good step
    replaced: bool = False  # whether `live` has been assigned since then
    exempt: bool = False
    may_be_mask: bool = False
    writes: int = 0

    @property
    def same_layout(self) -> bool:
        good, values = self.good, self.values
        if good is None or values is None:
            return good is values
        return (good.shape, good.dtype, good.device) == (values.shape, values.dtype, values.device)


class BufferKeeper:
    """Holds one copy of the model's buffers. All its methods expect `torch.no_grad()`."""

    def __init__(self, model: nn.Module, ignore: NamePatterns) -> None:
        self._model = model
        self._ignore = ignore
        self._buffers: dict[tuple[int, str], _Buffer] = {}
        self._held: list[Any] = []
        # Grouped for copying, and valid until any buffer is replaced or changes its layout.
        self._copies: list[tuple[list[Tensor], list[Tensor]]] | None = None
        self._hooks: dict[int, Any] = {}
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.start_from(None)

    def start_from(self, module: nn.Module | None) -> None:
        """Take the present buffers of `module`, or of the whole model, as the good ones."""
        self.refresh()
        starting = [each for each in self._buffers.values() if module in (None, each.module)]
        for buffer in starting:
            buffer.exempt = buffer.may_be_mask = False
        findings = {bad.name: bad for bad in self._report(starting).bad}
        for buffer in starting:
            buffer.exempt = buffer.name in findings
            self._adopt(buffer)
        if with_nan := [name for name, bad in findings.items() if bad.nan]:
            logger.warning(
                "these buffers hold NaN from the start, so they will not be checked: %s. If they "
                "come from a checkpoint, it may be damaged; if it is meant, list them in ignore.",
                listing(with_nan),
            )

    def refresh(self) -> bool:
        """Follow what the forward pass assigned. False if a buffer is new or has another shape."""
        places = [
            (module, key, tensor)
            for module in internals.modules_with_buffers(self._model)
            for key, tensor in internals.own_buffers(module).items()
        ]
        held = [tensor for _, _, tensor in places]
        if len(held) != len(self._held) or not all(map(operator.is_, held, self._held)):
            self._held = held
            self._follow(places)
        changed = [
            buffer
            for buffer in self._buffers.values()
            if buffer.replaced or self._has_moved(buffer)
        ]
        for buffer in changed:
            buffer.values = _copyable_values(buffer.live)
            self._copies = None
        return all(buffer.same_layout for buffer in changed)

    def check(self, found_inf: Tensor, may_wait: bool) -> FiniteReport:
        """Check all that are not masks. Without `may_wait`, nothing is read on the host."""
        buffers = list(self._buffers.values())
        if may_wait:
            report = self._report(buffers)
            if report.ok:
                return report
            findings = {bad.name: bad for bad in report.bad}
            for buffer in buffers:
                if bad := findings.get(buffer.name):
                    buffer.may_be_mask = bool(bad.neginf)
                    # A buffer that first appears with infinities was non-finite from its start.
                    buffer.exempt = buffer.good is None and not bad.nan
        else:
            for buffer in buffers:
                if buffer.values is not None and buffer.key not in _NEVER_MASKS:
                    written = internals.write_count(buffer.values) != buffer.writes
                    buffer.may_be_mask |= written or buffer.replaced
        return self._report(buffers, found_inf)

    def settle(self, roll_back: bool | Tensor) -> None:
        """Go back to the good copies, or make the present buffers the good ones."""
        if isinstance(roll_back, Tensor):
            self._keep_or_restore(roll_back)
        elif roll_back:
            self._restore()
        else:
            self._keep()

    def _follow(self, places: list[tuple[nn.Module, str, Any]]) -> None:
        known, self._buffers = self._buffers, {}
        prefixes: dict[int, str] = {}
        for module, key, tensor in places:
            buffer = known.get((id(module), key))
            if buffer is None:
                prefixes = prefixes or {id(each): at for at, each in self._model.named_modules()}
                buffer = _Buffer(module, key, f"{prefixes[id(module)]}.{key}".removeprefix("."))
                if buffer.name in self._ignore:
                    continue
                self._watch_loading(module)
            buffer.replaced |= buffer.live is not tensor
            buffer.live = tensor
            self._buffers[id(module), key] = buffer
        self._copies = None

    @staticmethod
    def _has_moved(buffer: _Buffer) -> bool:
        """Whether the same tensor has changed its layout, as after `resize_` or lazy creation."""
        if buffer.values is None or buffer.good is None:
            return buffer.live is not None and _copyable_values(buffer.live) is not None
        return buffer.values.shape != buffer.good.shape or buffer.values.dtype != buffer.good.dtype

    def _watch_loading(self, module: nn.Module) -> None:
        if id(module) not in self._hooks and not isinstance(module, torch.jit.ScriptModule):
            self._hooks[id(module)] = module.register_load_state_dict_post_hook(_AfterLoad(self))

    def _report(self, buffers: list[_Buffer], found_inf: Tensor | None = None) -> FiniteReport:
        names, tensors = [], []
        for buffer in buffers:
            if buffer.values is not None and not buffer.exempt:
                names.append(buffer.name)
                tensors.append(_unless_mask(buffer.values) if buffer.may_be_mask else buffer.values)
        if not tensors:
            return FiniteReport(0, [])
        return check_finite_(tensors, on_bad="report", found_inf=found_inf, names=names)

    def _adopt(self, buffer: _Buffer) -> None:
        buffer.was_none, buffer.replaced, buffer.good = buffer.live is None, False, None
        if buffer.values is not None:
            # A copy made in inference mode could never be written again.
            with torch.inference_mode(False):
                buffer.good = buffer.values.detach().clone()
            buffer.writes = internals.write_count(buffer.values)
        self._copies = None

    def _keep(self) -> None:
        if self._copies is None:
            for buffer in self._buffers.values():
                if not buffer.same_layout or buffer.values is None:
                    self._adopt(buffer)
                buffer.replaced = False
            self._copies = _in_groups(self._buffers.values())
        for copies, sources in self._copies:
            internals.copy_all(copies, sources)

    def _restore(self) -> None:
        for buffer in self._buffers.values():
            if buffer.same_layout:
                continue
            # A cache that grew may have its size noted elsewhere in the module, so it stays
            # unless the batch has spoilt it.
            buffer.exempt &= buffer.good is not None
            if not self._report([buffer]).ok and (buffer.good is not None or buffer.was_none):
                self._assign(buffer, None if buffer.good is None else buffer.good.clone())
        self._write_back()

    def _keep_or_restore(self, roll_back: Tensor) -> None:
        for buffer in self._buffers.values():
            if buffer.good is not None and buffer.values is not None:
                condition = roll_back.to(buffer.good.device)
                torch.where(condition, buffer.good, buffer.values, out=buffer.good)
        self._write_back()

    def _write_back(self) -> None:
        in_place = []
        for buffer in self._buffers.values():
            good, values = buffer.good, buffer.values
            if good is None or values is None or not buffer.same_layout:
                continue
            # A tensor that was assigned in this step may be a part of the caller's batch.
            unwritable = buffer.replaced or 0 in values.stride() or values.is_inference()
            if unwritable and values is buffer.live:
                self._assign(buffer, good.clone())
            else:
                in_place.append((buffer, values))
        for copies, targets in self._copies or _in_groups(buffer for buffer, _ in in_place):
            internals.copy_all(targets, copies)
        for buffer, values in in_place:
            buffer.writes = internals.write_count(values)

    def _assign(self, buffer: _Buffer, tensor: Tensor | None) -> None:
        internals.own_buffers(buffer.module)[buffer.key] = buffer.live = buffer.values = tensor
        buffer.replaced = False
        buffer.writes = 0 if tensor is None else internals.write_count(tensor)
        self._held, self._copies = [], None


class _AfterLoad:
    """A `load_state_dict` hook. It keeps no guard alive, and is inert in a copy of the model."""

    def __init__(self, keeper: BufferKeeper | None = None) -> None:
        self._keeper = None if keeper is None else weakref.ref(keeper)

    def __call__(self, module: nn.Module, incompatible_keys: Any) -> None:
        if self._keeper is not None and (keeper := self._keeper()) is not None:
            with torch.no_grad():
                keeper.start_from(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _AfterLoad, ()


def _remove_hooks(hooks: dict[int, Any]) -> None:
    for handle in hooks.values():
        handle.remove()


def _in_groups(buffers: Iterable[_Buffer]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The good copies beside the live values, in groups that one kernel can take."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
    for buffer in buffers:
        if buffer.good is not None and buffer.values is not None:
            copies, values = groups[buffer.good.device, buffer.good.dtype]
            copies.append(buffer.good)
            values.append(buffer.values)
    return list(groups.values())


def _copyable_values(buffer: Any) -> Tensor | None:
    """None for what is not a dense tensor with data: lazy, sparse, quantized, meta or wrapped."""
    if buffer is not None and is_dtensor(buffer):
        buffer = dense_values(buffer)
    if type(buffer) not in (Tensor, nn.Parameter) or buffer.layout is not torch.strided:
        return None
    return None if buffer.is_meta or buffer.is_quantized or buffer.is_nested else buffer


def _unless_mask(values: Tensor) -> Tensor:
    """`values`, or zeros if they hold both 0 and -inf and nothing else. Reads nothing back."""
    if not values.is_floating_point():
        return values
    return values.masked_fill(is_mask([values]), 0)
