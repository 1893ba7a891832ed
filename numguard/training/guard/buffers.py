"""Checking a model's buffers at each step, and taking back what a bad batch wrote to them."""

from __future__ import annotations

import logging
import operator
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from numguard._core import gateway
from numguard._text import listing
from numguard._torch import for_training as internals
from numguard._torch.for_ops import is_plain_eager
from numguard._trees import NamePatterns
from numguard.ops.finite.report import FiniteReport
from numguard.training.guard.first_call import OnTrainingCall, entry_points
from numguard.training.guard.frozen import FrozenParameters
from numguard.training.guard.good_copies import (
    STATISTICS,
    Buffer,
    copyable_values,
    in_groups,
    take_as_good,
    unless_mask,
)
from numguard.training.guard.meant import MeantValues
from numguard.training.guard.result import check_named
from numguard.training.guard.verdict import Verdict

logger = logging.getLogger("numguard")


class _Table(NamedTuple):
    """The extension's view of the buffers, good while they stay the same tensors: buffers.h."""

    native: Any
    buffers: list[Buffer]  # in the order of its entries
    kept_alive: tuple[Any, ...]


class BufferKeeper:
    """Holds a good copy of each of the model's buffers, to go back to when a step is skipped.

    Small frozen parameters count as buffers.
    A step runs from the model's first training call to `settle`:

    1. `begin_step` copies what the loop has written since the last step, such as an epoch counter.
       That is not the batch's doing, so a skip keeps it.
    2. `refresh` follows the buffers that the forward pass has assigned or resized.
    3. `check` looks for NaN and inf in them.
    4. `settle` either makes them the good copies, or writes the good copies back.

    While the buffers stay the same tensors, the extension does 3 and 4 through `table`, and
    `FusedStep` calls `note_outside_writes` and `end_step` itself.
    Call every method but `begin_step` under `torch.no_grad()`.
    """

    def __init__(
        self,
        model: nn.Module,
        ignore: NamePatterns,
        good: Mapping[str, Tensor | None],
        *,
        lenient: bool = False,
    ) -> None:
        """`good` has stored good copies by name. For the rest, the present values are good."""
        self.model, self._ignore = model, ignore
        self.is_paused = False  # a replay's calls of the model begin no step
        self._is_between_steps = False
        self._buffers: dict[tuple[int, str], Buffer] = {}  # by the module's id and the key
        self._ignored: set[tuple[int, str]] = set()
        self._frozen = FrozenParameters(model, ignore)
        self._meant = MeantValues() if lenient else None
        self._set_between: dict[Buffer, None] = {}  # those written before the present step began
        # If this step has had a call under `no_grad`: each tensor after it, and its write count.
        self._after_call: dict[Buffer, tuple[Any, int]] | None = None
        self._hooks: dict[Any, RemovableHandle] = {}
        # The rest only saves time, and is dropped when a buffer is replaced or changes its layout.
        self._held: list[Any] | None = None  # what the modules held at the last `refresh`
        self._copies: list[tuple[list[Tensor], list[Tensor]]] | None = None  # grouped for copying
        self._table: _Table | None = None
        self._steady_steps = 0  # a table is tried in the first step in which nothing has changed
        weakref.finalize(self, _remove_hooks, self._hooks)
        self.start_from(None, good)

    @property
    def table(self) -> Any:
        return self._table and self._table.native

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._buffers.values())

    def good_values(self) -> dict[str, Tensor | None]:
        return {each.name: each.good for each in self}

    def present_values(self) -> dict[str, Any]:
        return {each.name: each.held() for each in self}

    def start_from(
        self, module: nn.Module | None, good: Mapping[str, Tensor | None] | None = None
    ) -> None:
        """Take the present buffers of `module`, or of the whole model, as the good ones."""
        self._drop_table()
        if module is None:
            self._follow_frozen()
            self._follow_model()
        starting = list(self) if module is None else self._follow_module(module)
        for buffer in starting:
            self._adopt(buffer)
            if good and (stored := good.get(buffer.name)) is not None:
                buffer.good = stored.clone()
        copies = [(each.name, each.good) for each in starting if each.good is not None]
        findings = {bad.name: bad for bad in check_named(copies).bad}
        for buffer in starting:
            buffer.exempt, buffer.may_be_mask = buffer.name in findings, False
        self._steady_steps = int(module is None)
        if module is None:
            self._note_settled()
        if with_nan := [name for name, bad in findings.items() if bad.nan]:
            logger.warning(
                "these buffers hold NaN from the start, so they will not be checked: %s. If they "
                "come from a checkpoint, it may be damaged; if it is meant, list them in ignore.",
                listing(with_nan),
            )

    def begin_step(self, *_: Any) -> bool:
        """Note what was written since the last step ended, which a skip must not undo.

        Returns whether a step has begun with this call.
        """
        if self.is_paused or not self._is_between_steps:
            return False
        self._is_between_steps, is_first_call = False, self._after_call is None
        written = list(self._written_by_loop())
        if is_first_call and is_plain_eager():  # a function transform refuses a copy in place
            if not self._frozen.has_same_flags():
                self._start_newly_frozen()
            copied = self._frozen.copy()
            written = [each for each in written if each not in copied]
        for buffer in written:
            if (values := copyable_values(now := buffer.held())) is not None:
                buffer.set_between = now, values.detach().clone()
                self._set_between[buffer] = None
        if written and self._meant is not None:
            self._meant.look_early(self._set_between)
        return True

    def refresh(self) -> bool:
        """Follow what the forward pass assigned. False if a buffer is new or has another shape."""
        self._follow_frozen()
        is_same = self._follow_model()
        self._frozen.keep_possible_steps()
        if self._meant is not None and self._meant.excuse(self, self._set_between):
            self._drop_table()
        return is_same

    def review(self, key: Hashable, verdict: Verdict, report: FiniteReport) -> None:
        """Once a step's verdict is read. `key` stands for the optimizers that it was for."""
        if self._meant is not None and self._meant.review(key, self, verdict, report):
            self._drop_table()

    def check(self, found_inf: Tensor, may_wait: bool) -> FiniteReport:
        """Check all that are not masks. Without `may_wait`, nothing is read on the host."""
        buffers = list(self)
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
                if buffer.values is not None and buffer.key not in STATISTICS:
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
        self._is_between_steps, self._set_between, self._after_call = True, {}, None
        self._frozen.note_writes()

    def _note_settled(self) -> None:
        self.end_step()
        if self.table is not None:
            self.table.note_writes()
        elif self._steady_steps == 1:
            self._make_table()
        for buffer in self:
            if buffer.values is not None:
                buffer.writes_when_settled = internals.write_count(buffer.values)
        for module in entry_points(self.model) if self._buffers else ():
            if (key := ("call", id(module))) not in self._hooks:
                hook = OnTrainingCall(self.begin_step, self._after_no_grad_call)
                self._hooks[key] = internals.add_unlisted_pre_hook(module, hook)

    def _make_table(self) -> None:
        held = [each for each in self if each.live is not None]
        if all(each.values is each.live and each.good is not None for each in held):
            modules = internals.all_modules(self.model)
            entries = [(each.name, each.live, each.good, not each.exempt) for each in held]
            tables = [table for each in modules for table in internals.member_tables(each)]
            if (native := gateway.call("buffers", tables, entries)) is not None:
                self._table = _Table(native, held, (entries, tables, modules, self._held))

    def _drop_table(self) -> None:
        if self._table is None:
            return
        written = set(self.table.written() or ())
        for place, buffer in enumerate(self._table.buffers):
            count = internals.write_count(buffer.live)
            buffer.writes_when_settled = -1 if place in written else count
        self._table, self._steady_steps = None, 0

    def _written_by_loop(self) -> Iterator[Buffer]:
        if self._after_call is not None:
            marks, self._after_call = self._after_call, {}
            for buffer, (tensor, writes) in marks.items():
                if (now := buffer.held()) is not tensor or _writes_to(now) != writes:
                    yield buffer
        elif self._table is not None and self.table.has_same_members():
            yield from (self._table.buffers[place] for place in self.table.written())
        else:
            self._drop_table()
            for buffer in self:
                now = buffer.held()
                if now is not buffer.live or _writes_to(now) != buffer.writes_when_settled:
                    yield buffer

    def _after_no_grad_call(self) -> None:
        """It may have been a teacher's pass or an evaluation, after which the loop may write."""
        self._after_call = {each: (now := each.held(), _writes_to(now)) for each in self}
        self._is_between_steps = True

    def _follow_frozen(self) -> None:
        if self._frozen.follow():
            self._drop_table()
            self._held = None

    def _start_newly_frozen(self) -> None:
        with torch.no_grad():
            self._follow_frozen()
            self._follow_model()
            for buffer in self._frozen.kept:
                if buffer.good is None:
                    self._adopt(buffer)
                    buffer.exempt = not check_named([(buffer.name, buffer.good)])

    def _follow_module(self, module: nn.Module) -> list[Buffer]:
        """As `_follow_model`, at a cost that does not grow with the model."""
        places = [(id(module), key) for key in dict(internals.own_buffers(module).items())]
        if not all(each in self._buffers or each in self._ignored for each in places):
            self._follow_model()
        own = [self._buffers[each] for each in places if each in self._buffers]
        for buffer in own:
            buffer.live, buffer.values = buffer.held(), copyable_values(buffer.held())
        return own + [each for each in self._frozen.kept if each.module is module]

    def _follow_model(self) -> bool:
        if self.table is not None and self.table.is_current():
            return True
        self._drop_table()
        places = [
            (module, key, tensor)
            for module in internals.all_modules(self.model)
            for key, tensor in internals.own_buffers(module).items()
        ]
        held = [tensor for _, _, tensor in places]
        before = self._held
        if before is None or len(held) != len(before) or not all(map(operator.is_, held, before)):
            self._held = held
            self._follow(places)
        changed = [buffer for buffer in self if buffer.replaced or self._has_moved(buffer)]
        for buffer in changed:
            buffer.values = copyable_values(buffer.live)
            self._copies = None
        self._steady_steps = 0 if changed else self._steady_steps + 1
        return all(buffer.same_layout for buffer in changed)

    def _follow(self, places: list[tuple[nn.Module, str, Any]]) -> None:
        known, self._buffers, self._ignored = self._buffers, {}, set()
        prefixes: dict[int, str] = {}
        for module, key, tensor in places:
            buffer = known.get((id(module), key))
            if buffer is None or buffer.is_parameter:
                prefixes = prefixes or {id(each): at for at, each in self.model.named_modules()}
                buffer = Buffer(module, key, f"{prefixes[id(module)]}.{key}".removeprefix("."))
                if buffer.name in self._ignore:
                    self._ignored.add((id(module), key))
                    continue
            self._watch_loading(module)
            buffer.replaced |= buffer.live is not tensor
            buffer.live = tensor
            self._buffers[id(module), key] = buffer
        for buffer in self._frozen.kept:
            self._watch_loading(buffer.module)
            self._buffers[id(buffer.module), buffer.key] = buffer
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
        checked = [
            (each.name, unless_mask(each.values) if each.may_be_mask else each.values)
            for each in buffers
            if each.values is not None and not each.exempt
        ]
        return check_named(checked, found_inf)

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
            for buffer in self:
                if not buffer.same_layout or buffer.values is None:
                    self._adopt(buffer)
                buffer.replaced = False
            self._copies = in_groups(self)
        for copies, sources in self._copies:
            internals.copy_all(copies, sources)

    def _restore(self) -> None:
        for buffer in self:
            # No call of the model marked this step's beginning, or `.data` was assigned.
            if self._is_between_steps or not buffer.replaced:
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
        for buffer in self:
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
        for buffer in self:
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
        if buffer.is_parameter:
            buffer.live.data, tensor = tensor, buffer.live
        else:
            internals.own_buffers(buffer.module)[buffer.key] = tensor
        buffer.live = buffer.values = tensor
        buffer.replaced = False
        buffer.writes = 0 if tensor is None else internals.write_count(tensor)
        self._held = self._copies = None


def _writes_to(held: Any) -> int:
    return 0 if (values := copyable_values(held)) is None else internals.write_count(values)


class _AfterLoad:
    """A `load_state_dict` hook that keeps no guard alive."""

    def __init__(self, keeper: BufferKeeper) -> None:
        self._keeper = weakref.ref(keeper)

    def __call__(self, module: nn.Module, incompatible_keys: Any) -> None:
        if (keeper := self._keeper()) is not None and not keeper.is_paused:
            with torch.no_grad():
                keeper.start_from(module)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets a function of two arguments that does nothing, and that is
        # there without numguard.
        return getattr, (logging.NullHandler, "emit")


def _remove_hooks(hooks: dict[Any, RemovableHandle]) -> None:
    for handle in hooks.values():
        handle.remove()
