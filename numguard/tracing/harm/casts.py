"""Following a NaN or inf that was cast to an integer, which cannot show it.

The result gets a twin: a copy that holds another number in those places. Each op that reads the
result runs on the twin too. Where the two agree again, the value was discarded. Where they differ
at an index, a loss, a gradient or a weight, it does harm.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from numguard import ledger
from numguard._core.messages import dtype_name
from numguard._torch import for_tracing as internals
from numguard.reference.finite import is_bad
from numguard.tracing.harm.checks import Checks
from numguard.tracing.harm.escapes import Escapes
from numguard.tracing.origin import Origin
from numguard.tracing.record.elements import Geometry, is_plain
from numguard.tracing.record.events import Operand, same_randomness
from numguard.tracing.record.operators import Args, Kwargs, Operator, map_call, tensors_in
from numguard.tracing.record.sites import Context


@dataclasses.dataclass(eq=False)
class _Cast:
    source: Operand
    dtype: torch.dtype
    reader: Context
    unread: int = 0  # how many integer results hold it that no op has read

    def __str__(self) -> str:
        return f"a cast to {dtype_name(self.dtype)} at {self.reader.site}"


@dataclasses.dataclass
class _Twin:
    storage: UntypedStorage
    cast: _Cast
    is_read: bool = True


_TwinRun = tuple[list[Tensor], _Cast]  # the outputs, and the cast that makes them differ


class Casts:
    """True while any twin exists. Call all but `around` with tracing paused."""

    def __init__(self, checks: Checks, escapes: Escapes) -> None:
        self._sites, self._checks, self._escapes = checks.sites, checks, escapes
        self._twins: weakref.WeakKeyDictionary[UntypedStorage, _Twin] = weakref.WeakKeyDictionary()
        self._first_unread: dict[object, _Cast] = {}

    def __bool__(self) -> bool:
        return bool(self._twins)

    def begin(self, result: Tensor, source: Operand) -> None:
        """`result` was just cast from `source`, which is bad."""
        cast = _Cast(source, result.dtype, self._sites.here())
        if not is_plain(result):  # it cannot be followed
            self._report_harm(cast, None)
            return
        # From the other end of the range, so that a test of bounds drops both and a clamp does not.
        limits = torch.iinfo(result.dtype)
        wide = result.long()
        other = torch.where(wide > 0, limits.min // 2 + 1, limits.max // 2 - 2)
        spoilt = is_bad(source.values).to(result.device)
        self._set_twin(result, torch.where(spoilt, other, wide).to(result.dtype), cast)

    def taint_of(self, tensor: Any) -> _Cast | None:
        """The cast that makes the tensor differ from its twin. Asking counts as reading it."""
        twin = self._twins.get(tensor.untyped_storage()) if self and is_plain(tensor) else None
        if twin is None:
            return None
        if not twin.is_read:
            twin.is_read, twin.cast.unread = True, twin.cast.unread - 1
        return None if _agree(tensor, self._twin_of(tensor)) else twin.cast

    def require_untainted(self, tensor: Tensor, what: str) -> None:
        if cast := self.taint_of(tensor):
            self._report_harm(cast, what)

    def note_escape(self, tensor: Tensor, what: str) -> None:
        if cast := self.taint_of(tensor):
            what, reader = f"{cast}, and then {what}", self._sites.here()
            self._escapes.note_sighting(cast.source, what, reader)
            self._escapes.add(self._origin_of(cast), what, reader)

    def list_the_unread(self) -> None:
        """Integers that no op read may have gone to a kernel that no trace can see."""
        unread, self._first_unread = self._first_unread, {}
        for cast in unread.values():
            if cast.unread:
                what = f"a cast to {dtype_name(cast.dtype)} whose result no torch op read"
                self._escapes.add(self._origin_of(cast), what, cast.reader)

    def around(self, run: Callable[[], Any], operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Runs the op on the twins and then for real, and gives each output its twin."""
        with internals.unobserved():
            twin_run = self._run_on_twins(operator, args, kwargs)
        result = run()
        with internals.unobserved():
            if twin_run is not None:
                self._compare(operator, operator.outputs(args, kwargs, result), *twin_run)
            for target in operator.targets(args, kwargs) if twin_run is None else ():
                if is_plain(target) and target.untyped_storage() in self._twins:
                    self._set_twin(target, target, self._cast_in(target))
        return result

    def _run_on_twins(self, operator: Operator, args: Args, kwargs: Kwargs) -> _TwinRun | None:
        """None if no twin can make a difference to the outputs."""
        tainted = [x for x in tensors_in([args, list(kwargs.values())]) if self.taint_of(x)]
        if not tainted or operator.is_uninitialised:
            return None
        if operator.name in ("local_scalar_dense", "item"):
            self.note_escape(tainted[0], "item()")
            return None
        cast = self._cast_in(tainted[0])
        for index in operator.rule.guarded(args, kwargs) if operator.rule else ():
            if any(index is each for each in tainted):
                self._report_harm(self._cast_in(index), f"an index of {operator.name}")
                return None
        targets = operator.targets(args, kwargs)

        def other(value: Any) -> Any:
            if isinstance(value, torch.Generator):
                return value.clone_state()
            twin = self._twin_of(value) if any(value is each for each in tainted) else value
            return twin.clone() if any(value is each for each in targets) else twin

        if operator.is_replayable:
            with contextlib.suppress(RuntimeError, IndexError, ValueError), ledger.muted():
                args, kwargs = map_call(other, args, kwargs)
                with same_randomness(operator, tainted):
                    result = operator.op(*args, **kwargs)
                return operator.outputs(args, kwargs, result), cast
        self._report_harm(cast, operator.name)
        return None

    def _compare(self, operator: Operator, outputs: Args, twins: Args, cast: _Cast) -> None:
        for output, twin in zip(outputs, twins, strict=False):
            if output.shape != twin.shape:
                self._report_harm(cast, f"the size of the result of {operator.name}")
            elif is_plain(output):
                self._set_twin(output, twin, cast, is_sole=len(outputs) == 1)
                if operator.writes_in_place and (name := self._checks.state_name(output)):
                    self.require_untainted(output, name)

    def _set_twin(self, tensor: Tensor, values: Tensor, cast: _Cast, is_sole: bool = True) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            if _agree(tensor, values):
                return
            self._twins[storage] = _Twin(storage.clone(), cast)
        twin = self._twins[storage]
        self._twin_of(tensor).copy_(values)
        if torch.equal(_bytes_of(storage), _bytes_of(twin.storage)):
            del self._twins[storage]
        elif is_sole and twin.is_read and not tensor.is_floating_point():
            twin.is_read, twin.cast.unread = False, twin.cast.unread + 1
            line = twin.cast.reader.site.stack
            if not getattr(self._first_unread.get(line), "unread", 0):
                self._first_unread[line] = twin.cast

    def _twin_of(self, tensor: Tensor) -> Tensor:
        return Geometry.of(tensor).view_in(self._twins[tensor.untyped_storage()].storage)

    def _cast_in(self, tensor: Tensor) -> _Cast:
        return self._twins[tensor.untyped_storage()].cast

    def _origin_of(self, cast: _Cast) -> Origin | None:
        return self._checks.fault_in(cast.source, cast.reader)

    def _report_harm(self, cast: _Cast, what: str | None) -> None:
        reached = str(cast) + (f", and then {what}" if what else "")
        self._checks.report_harm(self._origin_of(cast), reached, self._sites.here())


def _agree(one: Tensor, other: Tensor) -> bool:
    return bool(((one == other) | ((one != one) & (other != other))).all())


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return Geometry((storage.nbytes(),), (1,), 0, torch.uint8).view_in(storage)
