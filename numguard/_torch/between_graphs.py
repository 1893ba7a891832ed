"""Standing around a call that a script may have compiled, and leaving it compiled."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from numguard._torch.for_training import is_in_backward, never_compiled
from numguard._torch.seams import Around

_set_aside = threading.local()  # `.callback`: the compiler's, while an `around` runs


def between_graphs(around: Around, left_out: Callable[[], None]) -> Around:
    """For `seams.wrapped`: the compiler never sees `around`, but it does see what `run` calls.

    Where a graph may not break, `around` is left out, and `left_out` is called while it is built.
    """
    frames: Any = torch._C._dynamo.eval_frame

    def with_callback(callback: Any, function: Any) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before = frames.set_eval_frame(callback)
            try:
                return function(*args, **kwargs)
            finally:
                frames.set_eval_frame(before)

        return call

    def outside(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        own, outer = frames.set_eval_frame(None), getattr(_set_aside, "callback", None)
        # One `around` may reach another by itself, as a scaler's does its optimizer's.
        callback = _set_aside.callback = outer if own is None else own
        try:
            if callback is not None:
                run = partial(with_callback(callback, run.func), *run.args, **run.keywords)
            return around(run, *args, **kwargs)
        finally:
            _set_aside.callback = outer
            frames.set_eval_frame(own)

    def is_whole_graph() -> bool:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        if is_whole := bool(InstructionTranslator.current_tx().one_graph):
            left_out()
        return is_whole

    # As `assume_constant_result`, which would import the compiler.
    vars(is_whole_graph).update(_dynamo_marked_constant=True)
    uncompiled = never_compiled(outside, recursive=False)

    def choose(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and is_whole_graph():
            return run()
        return uncompiled(run, *args, **kwargs)

    return choose


def can_change_modes() -> bool:
    """Not inside a block that will put the dispatcher's keys back as they were.

    Those are a backward pass, inference mode and a call of a compiled function. After one, torch
    would overlook a new dispatch mode, or fail for want of one that has gone.
    """
    if is_in_backward() or torch.is_inference_mode_enabled():
        return False
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return not any("saved_dynamic_layer_stack_depth" in each.co_varnames for each in codes)
