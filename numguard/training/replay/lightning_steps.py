"""Running a Lightning module's `training_step` again, outside the loop that counts batches."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from numguard._torch import seams


@dataclasses.dataclass
class BatchCall:
    """What `training_step` was given besides its batch, and the step that it ended in, if any."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    step: Callable[..., Any] | None = None


def run_again(
    trainer: Any,
    training_step: Callable[..., Any],
    batches: Iterable[tuple[Any, BatchCall]],
    begin_batch: Callable[[], None],
) -> None:
    """What the module logs in a replay is dropped, since it has been logged once."""
    module, strategy, is_first = trainer.lightning_module, trainer.strategy, True
    for batch, call in batches:

        def closure(batch: Any = batch, call: BatchCall = call, zeroes: bool = is_first) -> None:
            output = training_step(batch, *call.args, **call.kwargs)
            if module.automatic_optimization:
                _backward(trainer, trainer.optimizers[0], output, zeroes)

        begin_batch()
        with contextlib.ExitStack() as stack:
            stack.enter_context(seams.replaced(module, "log", lambda *_, **__: None))
            accumulates = module.automatic_optimization and call.step is None
            if accumulates and hasattr(strategy, "block_backward_sync"):
                stack.enter_context(strategy.block_backward_sync())
            closure() if call.step is None else call.step(closure)
        is_first = call.step is not None


def _backward(trainer: Any, optimizer: Optimizer, output: Any, zeroes: bool) -> None:
    if zeroes:
        optimizer.zero_grad()
    if (loss := output.get("loss") if isinstance(output, Mapping) else output) is not None:
        trainer.strategy.backward(loss / trainer.accumulate_grad_batches, optimizer)
