"""What differs between the supported versions of torch. docs/install.md has the table."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch

from numguard.errors import NumguardError

OLDEST, NEWEST_TESTED = (2, 4), (2, 14)
_major, _minor = map(int, re.findall(r"\d+", torch.__version__)[:2])
VERSION = _major, _minor

# What an older torch cannot do, and the first version that can.
VMAP = "`torch.vmap` over a numguard op", (2, 6)  # 2.5 takes rules, but fails to nest them
GRAPHS = "A numguard op inside a compiled graph", (2, 10)

Feature = tuple[str, tuple[int, int]]
Function = TypeVar("Function", bound=Callable[..., Any])


def has(feature: Feature) -> bool:
    return feature[1] <= VERSION


def lack(feature: Feature, advice: str) -> NumguardError:
    what, (major, minor) = feature
    return NumguardError(
        f"{what} needs torch {major}.{minor} or later, and this is {torch.__version__}. {advice}"
    )


if VERSION < OLDEST:
    raise ImportError(f"numguard needs torch 2.4 or later, and this is torch {torch.__version__}")

# Before torch 2.10 there is none, and the extension reads a tensor's attributes.
exchange_table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
# Before torch 2.8 a compiler captures an op that waits, and the op then refuses.
WAITING_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
# Before torch 2.6 there is no `set_stance`, and a compiled function starts the compiler with this.
CALLBACK_SETTER = {(2, 4): "set_eval_frame", (2, 5): "_maybe_set_eval_frame"}.get(VERSION)
# Before torch 2.5 fused attention also gives NaN where every key is masked.
ATTENTION_SPARES_MASKED_ROWS = VERSION >= (2, 5)
# Before torch 2.9 a mode must register with `cond` and each of its kin.
MODES_SEE_HIGHER_ORDER_OPS = VERSION >= (2, 9)
# Before torch 2.6 `as_subclass` fails under any mode.
MODES_ALLOW_AS_SUBCLASS = VERSION >= (2, 6)
# Before torch 2.14 the CPU's `repeat_interleave` refuses these, as CUDA's does.
NARROW_REPEATS = (torch.int8, torch.int16, torch.uint8) if VERSION >= (2, 14) else ()


def dtype_named(name: str) -> torch.dtype | None:
    """None for one that this torch lacks, such as `float8_e8m0fnu` before 2.7."""
    # `vars`, because `getattr` on torch can import a submodule.
    dtype = vars(torch).get(name)
    return dtype if isinstance(dtype, torch.dtype) else None


def dtensor_class() -> Any:
    """Importing it is slow, and none can exist until someone else has done so."""
    home = "torch.distributed.tensor" if VERSION >= (2, 5) else "torch.distributed._tensor"
    return getattr(sys.modules.get(home), "DTensor", None)


def _increment_each(tensors: Iterable[torch.Tensor]) -> None:
    increment: Any = torch._C._increment_version
    for each in tensors:
        if not each.is_inference():
            increment(each)


increment_version = torch._C._increment_version if VERSION >= (2, 5) else _increment_each


def register_vmap(op: Any, rule: Any, library: torch.library.Library) -> None:
    if has(VMAP):
        torch.library.register_vmap(op, rule, lib=library)
        return

    def refuse(*_: Any) -> None:
        raise lack(VMAP, "The ops take batches, so call it on the whole batch.")

    library.impl(op, refuse, "FuncTorchBatched")


def public_op(function: Function) -> Function:
    """The function itself; or for a compiler that would drop its check, one that breaks the graph.

    `torch.compiler.disable` would import the compiler, and cost more than a small op does.
    """
    if has(GRAPHS):
        return function
    frames: Any = torch._C._dynamo.eval_frame

    def outside_graphs(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _break_graph()
        callback = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(callback)

    if VERSION < (2, 7):
        frames.skip_code(outside_graphs.__code__)
    else:
        leave_alone = frames._FrameExecStrategy(
            frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        )
        frames.set_code_exec_strategy(outside_graphs.__code__, leave_alone)
    return cast(Function, functools.wraps(function)(outside_graphs))


def _break_graph() -> None:
    """Where a graph may not break, the compiler's error shows this function's name."""


_break_graph.__qualname__ = str(lack(GRAPHS, "Without fullgraph=True it runs between graphs."))
vars(_break_graph).update(_torchdynamo_disable=True)
