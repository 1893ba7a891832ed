"""The private torch APIs that tracing needs, each behind one name."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.utils import _python_dispatch

from numguard._torch.for_ops import LAZY_KEYS, switched_on

Engine = Callable[..., Any]

# The number that this thread's next autograd node will get.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
# The node whose backward is running in this thread, or None.
running_node: Callable[[], Any] = torch._C._current_autograd_node
# Whether two tensors lie in one storage.
share_storage: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode for use while `torch.compile` is off, which also sees `cond` and its kin."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch switches the compiler off and on again around every op.
        return False


def active_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Ops run exactly as called, and no mode, transform or autograd graph learns of them."""
    with (
        _python_dispatch._disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        switched_on(LAZY_KEYS),
        torch.no_grad(),
    ):
        yield


def node_number(node: Any) -> int:
    return node._sequence_nr()


def is_python_node(node: Any) -> bool:
    """Whether the node belongs to a custom `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return getattr(op, "_schema", None)


def base_of(tensor: Tensor) -> Tensor | None:
    return tensor._base


def own_parameters_and_buffers(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Without the public iterators, which subclasses override and half-built modules break."""
    return vars(module).get("_parameters", {}), vars(module).get("_buffers", {})


def is_wrapper_class(cls: type) -> bool:
    """Whether tensors of this class, like `DTensor`, keep their numbers in inner tensors."""
    return hasattr(cls, "__tensor_flatten__")


def unwrap(tensor: Any) -> Tensor | None:
    """The tensor that ops really run on, inside any transform or wrapper. None for a fake one."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_legacy_batchedtensor(tensor):  # from grad(is_grads_batched=True)
        tensor = torch._remove_batch_dim(tensor, 1, 1, 0)
        if _functorch.is_legacy_batchedtensor(tensor):
            return None
    if is_wrapper_class(type(tensor)):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return next((unwrap(each) for each in inner if isinstance(each, Tensor)), None)
    return tensor if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ else None


class EngineHook:
    """While held, sends every `backward()` and `autograd.grad()` through `around(engine, ...)`.

    A dispatch mode sees the ops of a backward pass, but neither its roots nor its results.
    """

    def __init__(self, around: Callable[..., Any]) -> None:
        self._around = around
        self._lock = threading.Lock()
        self._holders = 0
        self._engine: Engine = torch.autograd._engine_run_backward

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._holders == 0:
                self._engine = torch.autograd._engine_run_backward
                torch.autograd._engine_run_backward = self._run  # type: ignore[assignment]
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if self._holders == 0:
                    torch.autograd._engine_run_backward = self._engine

    def _run(
        self, roots: Any, seeds: Any, retain: bool, create_graph: bool, *rest: Any, **options: Any
    ) -> Any:
        def run() -> Any:
            return self._engine(roots, seeds, retain, create_graph, *rest, **options)

        return self._around(run, roots, create_graph, options["accumulate_grad"])
