"""`trace`, and the object that it gives."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from numguard._torch import for_tracing as internals
from numguard.errors import NonFiniteError
from numguard.tracing import terminal
from numguard.tracing.elements import kind_of, numbers_of, value_at
from numguard.tracing.history import History
from numguard.tracing.judge import Judge
from numguard.tracing.lineage import Genealogist, most_to_blame
from numguard.tracing.models import Models
from numguard.tracing.origin import Origin
from numguard.tracing.recorder import Recorder
from numguard.tracing.sites import Sites

DEFAULT_MEMORY_LIMIT = 2**30


def trace(
    model: nn.Module | Sequence[nn.Module] | None = None,
    *,
    scaler: Any = None,
    raise_on_harm: bool = True,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> Trace:
    """A context that follows NaN and inf from op to op, and names the op behind any that harms.

    Args:
        model: a module or a list of them, whose parameters and buffers must stay finite.
        scaler: the `GradScaler` in use, whose overflows in backward are then no harm.
        raise_on_harm: raise `NonFiniteError` at each harm. Either way `.harm` holds the first.
        memory_limit: the bytes to spend on copies of the operands of ops with bad results.
    """
    given: Any = () if model is None else model
    models = list(given) if isinstance(given, (list, tuple)) else [given]
    for each in models:
        if not isinstance(each, nn.Module):
            raise TypeError(
                f"trace: model must be an nn.Module or a list of them, not {type(each).__name__}"
            )
    if scaler is not None and not callable(getattr(scaler, "is_enabled", None)):
        raise TypeError(f"trace: scaler must be a GradScaler, not {type(scaler).__name__}")
    if memory_limit < 0:
        raise ValueError(f"trace: memory_limit must be a number of bytes, not {memory_limit}")
    is_scaling = scaler is not None and scaler.is_enabled()
    return Trace(models, _raise_error if raise_on_harm else None, is_scaling, memory_limit)


class Trace:
    """One traced block. Its findings stay readable after the block.

    Attributes:
        harm: the `Origin` of the first value that did harm, or None.
    """

    def __init__(
        self,
        models: Sequence[nn.Module] | None,
        on_harm: Callable[[Origin], None] | None,
        is_scaling: bool = False,
        memory_limit: int = DEFAULT_MEMORY_LIMIT,
    ) -> None:
        """With `models=None` it finds the program's modules and loss scalers itself."""
        self.harm: Origin | None = None
        self._given = models
        self._on_harm = on_harm
        self._is_scaling = is_scaling
        self._memory_limit = memory_limit
        self._judge: Judge | None = None
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Trace:
        if self._judge is not None:
            raise RuntimeError("a trace can be entered only once: call numguard.trace() again")
        finds_all, is_scaling = self._given is None, self._is_scaling
        models = Models(self._given or (), watch_all=finds_all)
        sites = Sites(models)
        genealogist = Genealogist(models)
        history = History(self._memory_limit, genealogist.summarise)
        judge = Judge(models, sites, history, genealogist, self._handle_harm)
        recorder = Recorder(
            sites, history, judge, lambda: is_scaling or (finds_all and sites.saw_scaler)
        )
        with contextlib.ExitStack() as stack:
            # A fused kernel has no line to blame.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(models.following_changes())
            stack.enter_context(_engine_hook.held())
            stack.enter_context(recorder)
            # The judge refers back to this object, and a cycle would keep a trace of each step.
            stack.callback(judge.stop_judging)
            stack.callback(sites.forget_nodes)
            self._exit_stack = stack.pop_all()
        self._judge = judge
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._exit_stack, internals.unobserved():
            if error_type is None:
                self._entered().check_all_state()

    @property
    def swallowed(self) -> list[Origin]:
        """The origins of values that `safe_*` ops swallowed: the first at each line."""
        return list(self._entered().swallowed)

    def origin(self, tensor: Tensor, index: Sequence[int] | None = None) -> Origin | None:
        """Where a NaN or inf in `tensor` came from, or None if there is none.

        Without an `index` it looks at the first NaN, +inf and -inf, and gives the earliest origin
        that is not a mere mask, if there is one.
        """
        if not isinstance(tensor, Tensor):
            raise TypeError(f"origin: expected a tensor, not {type(tensor).__name__}")
        judge = self._entered()
        with internals.unobserved():
            if index is None:
                lineages = judge.lineages(tensor)
                return most_to_blame(lineages).origin if lineages else None
            values = numbers_of(tensor)
            if values is None:
                return None
            position = _position_of(tuple(index), tuple(values.shape))
            is_bad = kind_of(value_at(values, position)) is not None
            return judge.lineage(values, position).origin if is_bad else None

    def _entered(self) -> Judge:
        if self._judge is None:
            raise RuntimeError("this trace has not begun: use it as `with numguard.trace() as t:`")
        return self._judge

    def _handle_harm(self, origin: Origin) -> None:
        self.harm = self.harm or origin
        if self._on_harm is None:
            self._entered().stop_judging()
        else:
            self._on_harm(origin)


def _raise_error(origin: Origin) -> None:
    terminal.color_uncaught_errors()
    raise NonFiniteError(str(origin), origin=origin)


def _position_of(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    if len(index) != len(shape) or any(not -n <= i < n for i, n in zip(index, shape, strict=True)):
        raise IndexError(f"origin: index {index} is not an element of a tensor of shape {shape}")
    return sum(i % shape[dim] * math.prod(shape[dim + 1 :]) for dim, i in enumerate(index))


def _around_backward(run: Callable[[], Any], *details: Any) -> Any:
    """The hook serves all threads, and each has its own modes."""
    for mode in internals.active_modes():
        if isinstance(mode, Recorder) and mode.is_at_home:
            run = functools.partial(mode.judge.around_backward, run, *details)
    return run()


_engine_hook = internals.EngineHook(_around_backward)
