"""Checking a model's buffers at each step, and taking back what a bad batch wrote to them."""

from __future__ import annotations

import logging
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from numguard._core import gateway
from numguard._text import listing
from numguard._torch import for_training as internals
from numguard._trees import NamePatterns
from numguard.ops.finite.check import check_finite_
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.first_call import OnTrainingCall, entry_points
from numguard.training.guard.good_copies import (
    Buffer,
    copyable_values,
    in_groups,
    take_as_good,
    unless_mask,
)

logger = logging.getLogger("numguard")

_NEVER_MASKS = ("running_mean", "running_var")
_Buffer = Buffer  # as stored guards name it


class BufferKeeper:
    """Holds one copy of the model's buffers. All but `begin_step` expect `torch.no_grad()`."""

    # Defaults on the class also serve a keeper that an earlier release pickled.
    _between_steps = False
    _set_between: tuple[Buffer, ...] = ()
    # The extension's view of the buffers, while they stay the same tensors. See buffers.h.
    table: Any = None
    _in_table: Any = None  # its entries' buffers, and all that it needs alive
    _has_changed = True  # since a table was last tried
    _is_steady = True  # in the present step

    def __init__(self, model: nn.Module, ignore: NamePatterns) -> None:
        self._model = model
        self._ignore = ignore
        self._buffers: dict[tuple[int, str], Buffer] = {}
        self._held: list[Any] = []
        # Grouped for copying, and valid until any buffer is replaced or changes its layout.
        self._copies: list[tuple[list[Tensor], list[Tensor]]] | None = None
        self._hooks: dict[Any, Any] = {}
        # For each buffer ever written between steps: its dict, its key, and what it was before.
        self.set_outside: dict[Any, tuple[Any, str, Any]] = {}
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.start_from(None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": {}, "table": None, "_in_table": None, "_has_changed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's modules have other ids, and none of the hooks."""
        vars(self).update(state, _hooks={}, _held=[], _copies=None, _between_steps=False)
        self.set_outside = {}
        weakref.finalize(self, _remove_hooks, self._hooks)
        self._buffers = {(id(each.module), each.key): each for each in self._buffers.values()}
        for buffer in self._buffers.values():
            if vars(buffer.module):  # one that holds the guard is still empty, and is watched later
                self._watch_loading(buffer.module)

    def start_from(self, module: nn.Module | None) -> None:
        """Take the present buffers of `module`, or of the whole model, as the good ones."""
        self._drop_table()
        self.refresh()
        starting = [each for each in self._buffers.values() if module in (None, each.module)]
        for buffer in starting:
            buffer.exempt = buffer.may_be_mask = False
        findings = {bad.name: bad for bad in self._report(starting).bad}
        for buffer in starting:
            buffer.exempt = buffer.name in findings
            self._adopt(buffer)
        if module is None:
            self._is_steady = True
            self._note_settled()
        if with_nan := [name for name, bad in findings.items() if bad.nan]:
            logger.warning(
                "these buffers hold NaN from the start, so they will not be checked: %s. If they "
                "come from a checkpoint, it may be damaged; if it is meant, list them in ignore.",
                listing(with_nan),
            )

    def begin_step(self) -> None:
        """Note what was written since the last step ended, which a skip must not undo."""
        for buffer, now, values in self.find_outside_writes():
            buffer.set_between = now, values.detach().clone()
            self._set_between += (buffer,)
        self._between_steps = False

    def find_outside_writes(self) -> list[tuple[Buffer, Any, Tensor]]:
        """Between steps, the buffers written since the last, with their tensors and values."""
        if not self._between_steps:
            return []
        candidates: Iterable[Buffer] = self._buffers.values()
        if self.table is not None and self.table.has_same_members():
            candidates = [self._in_table[0][place] for place in self.table.written()]
            for buffer in candidates:
                buffer.writes_when_settled = -1
        else:
            self._drop_table()
        found = []
        for buffer in candidates:
            own, place = internals.own_buffers(buffer.module), (id(buffer.module), buffer.key)
            now = own.get(buffer.key)
            values = buffer.values if now is buffer.live else copyable_values(now)
            if values is None:
                continue
            if (
                now is not buffer.live
                or internals.write_count(values) != buffer.writes_when_settled
            ):
                found.append((buffer, now, values))
                is_plain = buffer.values is buffer.live
                if place not in self.set_outside and is_plain and buffer.good is not None:
                    self.set_outside[place] = own, buffer.key, (buffer.live, buffer.good.clone())
        return found

    def refresh(self) -> bool:
        """Follow what the forward pass assigned. False if a buffer is new or has another shape."""
        if self.table is not None and self.table.is_current():
            return True
        self._drop_table()
        places = [
            (module, key, tensor)
            for module in internals.all_modules(self._model)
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
            buffer.values = copyable_values(buffer.live)
            self._copies, self._has_changed = None, True
        self._is_steady = not changed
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
        if roll_back is not False:
            self.note_outside_writes()
        if isinstance(roll_back, Tensor):
            self._keep_or_restore(roll_back)
        elif roll_back:
            self._restore()
        else:
            self._keep()
        self._note_settled()

    def note_outside_writes(self) -> None:
        """Before a skip is possible: what was written between steps is to be gone back to."""
        for buffer in self._set_between:
            if buffer.set_between is not None:
                take_as_good(buffer, *buffer.set_between)

    def end_step(self) -> None:
        for buffer in self._set_between:
            buffer.set_between = None
        self._between_steps, self._set_between = True, ()

    def _note_settled(self) -> None:
        self.end_step()
        if self.table is not None:
            self.table.note_writes()
        elif self._has_changed and self._is_steady:
            self._make_table()
        for buffer in self._buffers.values():
            if buffer.values is not None:
                buffer.writes_when_settled = internals.write_count(buffer.values)
        for module in entry_points(self._model) if self._buffers else ():
            if (key := ("call", id(module))) not in self._hooks:
                hook = OnTrainingCall(self.begin_step)
                self._hooks[key] = internals.add_unlisted_pre_hook(module, hook)

    def _make_table(self) -> None:
        self._has_changed = False
        held = [each for each in self._buffers.values() if each.live is not None]
        if all(each.values is each.live and each.good is not None for each in held):
            modules = internals.all_modules(self._model)
            entries = [(each.name, each.live, each.good, not each.exempt) for each in held]
            tables = [table for each in modules for table in internals.member_tables(each)]
            self.table = gateway.call("buffers", tables, entries)
            self._in_table = held, entries, tables, modules, self._held

    def _drop_table(self) -> None:
        if self.table is None:
            return
        written = set(self.table.written() or ())
        for place, buffer in enumerate(self._in_table[0]):
            count = internals.write_count(buffer.live)
            buffer.writes_when_settled = -1 if place in written else count
        self.table, self._in_table, self._has_changed = None, None, True

    def _follow(self, places: list[tuple[nn.Module, str, Any]]) -> None:
        known, self._buffers = self._buffers, {}
        prefixes: dict[int, str] = {}
        for module, key, tensor in places:
            buffer = known.get((id(module), key))
            if buffer is None:
                prefixes = prefixes or {id(each): at for at, each in self._model.named_modules()}
                buffer = Buffer(module, key, f"{prefixes[id(module)]}.{key}".removeprefix("."))
                if buffer.name in self._ignore:
                    continue
            self._watch_loading(module)
            buffer.replaced |= buffer.live is not tensor
            buffer.live = tensor
            self._buffers[id(module), key] = buffer
        self._copies = None

    @staticmethod
    def _has_moved(buffer: Buffer) -> bool:
        """Whether the same tensor has changed its layout, as after `resize_` or lazy creation."""
        if buffer.values is None or buffer.good is None:
            return buffer.live is not None and copyable_values(buffer.live) is not None
        return not buffer.same_layout

    def _watch_loading(self, module: nn.Module) -> None:
        if id(module) not in self._hooks and not isinstance(module, torch.jit.ScriptModule):
            self._hooks[id(module)] = module.register_load_state_dict_post_hook(_AfterLoad(self))

    def _report(self, buffers: list[Buffer], found_inf: Tensor | None = None) -> FiniteReport:
        names, tensors = [], []
        for buffer in buffers:
            if buffer.values is not None and not buffer.exempt:
                names.append(buffer.name)
                tensors.append(unless_mask(buffer.values) if buffer.may_be_mask else buffer.values)
        if not tensors:
            return FiniteReport(0, [])
        return check_finite_(tensors, on_bad="report", found_inf=found_inf, names=names)

    def _adopt(self, buffer: Buffer) -> None:
        self._drop_table()
        buffer.was_none, buffer.replaced, buffer.good = buffer.live is None, False, None
        if buffer.values is not None:
            # A copy made in inference mode could never be written again.
            with torch.inference_mode(False):
                buffer.good = buffer.values.detach().clone()
            buffer.writes = buffer.writes_when_settled = internals.write_count(buffer.values)
        buffer.set_between = self._copies = None

    def _keep(self) -> None:
        if self._copies is None:
            for buffer in self._buffers.values():
                if not buffer.same_layout or buffer.values is None:
                    self._adopt(buffer)
                buffer.replaced = False
            self._copies = in_groups(self._buffers.values())
        for copies, sources in self._copies:
            internals.copy_all(copies, sources)

    def _restore(self) -> None:
        for buffer in self._buffers.values():
            # No call of the model marked this step's beginning, or `.data` was assigned.
            if self._between_steps or not buffer.replaced:
                buffer.move_like(buffer.values)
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
            good, values = buffer.good, buffer.values
            if good is None or values is None:
                continue
            if good.is_cpu and not roll_back.is_cpu and good.equal(values):
                good.copy_(values)  # the verdict makes no difference, so nothing waits for it
            else:
                torch.where(roll_back.to(good.device), good, values, out=good)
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
        for copies, targets in self._copies or in_groups(buffer for buffer, _ in in_place):
            # Unseen by autograd, as batch norm's own writes are: a GAN's generator has saved its
            # statistics for a backward pass that comes after the other network's step.
            internals.copy_all([each.data for each in targets], copies)
        for buffer, values in in_place:
            buffer.writes = internals.write_count(values)

    def _assign(self, buffer: Buffer, tensor: Tensor | None) -> None:
        self._drop_table()
        internals.own_buffers(buffer.module)[buffer.key] = buffer.live = buffer.values = tensor
        buffer.replaced = False
        buffer.writes = 0 if tensor is None else internals.write_count(tensor)
        self._held, self._copies = [], None


class _AfterLoad:
    """A `load_state_dict` hook that keeps no guard alive. Users' files name this class."""

    def __init__(self, keeper: BufferKeeper | None = None) -> None:
        self._keeper = None if keeper is None else weakref.ref(keeper)

    def __call__(self, module: nn.Module, incompatible_keys: Any) -> None:
        if self._keeper is not None and (keeper := self._keeper()) is not None:
            with torch.no_grad():
                keeper.start_from(module)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a function of two arguments that does nothing, and that is
        # there without numguard.
        return getattr, (logging.NullHandler, "emit")


def _remove_hooks(hooks: dict[Any, Any]) -> None:
    for handle in hooks.values():
        handle.remove()
