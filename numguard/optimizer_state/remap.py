"""Carrying optimizer state over to a parameter whose rows were pruned, copied or added."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from numguard._text import counted, plural
from numguard.errors import IndexOutOfBoundsError, OptimizerStateError
from numguard.optimizer_state.parameters import parameters_of, require_optimizer
from numguard.optimizer_state.shapes import FACTORED_DIMS


def remap_optimizer_rows(
    optimizer: Optimizer, old: Tensor, new: Tensor, rows: Tensor | np.ndarray | Sequence[int]
) -> None:
    """Carry a parameter's optimizer state over to a pruned or grown one.

    The count of steps is one for the whole parameter, and is kept. Putting `new` into the model is
    the caller's job. If this raises, nothing has changed.

    Args:
        optimizer: the one that holds `old`. It holds `new` afterwards.
        old: the parameter as it was, `(n, ...)`.
        new: the parameter that replaces it, `(m, ...)`.
        rows: `m` integers. Row `i` of `new` came from row `rows[i]` of `old`, and -1 starts afresh.

    Example:
        >>> points = nn.Parameter(torch.zeros(2))
        >>> optimizer, points.grad = torch.optim.Adam([points]), torch.tensor([1.0, 2.0])
        >>> optimizer.step()
        >>> grown = nn.Parameter(torch.zeros(3))
        >>> remap_optimizer_rows(optimizer, points, grown, [1, 0, -1])
        >>> optimizer.state[grown]["exp_avg"]
        tensor([0.2000, 0.1000, 0.0000])
    """
    _require_replaceable(optimizer, old, new)
    group = next(g for g in optimizer.param_groups if any(old is each for each in g["params"]))
    entry = optimizer.state.get(old, {})
    # After `parameter.data = ...` only the state remembers how many rows there were.
    sizes = [len(value) for key, value in entry.items() if _has_rows(key, value, new)]
    index = _row_index(rows, len(new), max(sizes, default=None) if old is new else len(old))
    with torch.no_grad():
        remapped = {}
        for key, value in entry.items():
            has_rows = _has_rows(key, value, new)
            is_shaped = isinstance(value, Tensor) and value.ndim and key not in FACTORED_DIMS
            if has_rows and (old is new or len(value) == len(old)):
                value = _take_rows(value, index, _fresh_value(key, group, new))
            elif has_rows or is_shaped:
                raise OptimizerStateError(
                    f"the state {key} has shape {tuple(value.shape)}, not one row for each row of "
                    f"the parameter's {tuple(old.shape)}, so it cannot be remapped. Delete "
                    "optimizer.state[old] first to start the whole parameter afresh."
                )
            remapped[key] = value

    group["params"][:] = [new if each is old else each for each in group["params"]]
    optimizer.state.pop(old, None)
    if remapped:
        optimizer.state[new] = remapped


def _require_replaceable(optimizer: Optimizer, old: Tensor, new: Tensor) -> None:
    require_optimizer(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise OptimizerStateError("LBFGS keeps no state by rows. Build a new optimizer instead.")
    for argument, tensor in (("old", old), ("new", new)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must be a tensor, not {type(tensor).__name__}")
    held = set(map(id, parameters_of(optimizer)))
    if id(old) not in held:
        raise ValueError("old is not among the optimizer's parameters")
    if new is not old and id(new) in held:
        raise ValueError("new is already among the optimizer's parameters")
    if not new.is_leaf or (old.requires_grad and not new.requires_grad):
        raise ValueError("new would get no gradient: wrap it in torch.nn.Parameter first")
    if old.ndim == 0 or new.ndim == 0 or old.shape[1:] != new.shape[1:]:
        raise ValueError(
            "old and new must have rows, and differ only in how many, but their shapes are "
            f"{tuple(old.shape)} and {tuple(new.shape)}"
        )
    if (old.dtype, old.device) != (new.dtype, new.device):
        raise ValueError(
            f"old is {old.dtype} on {old.device}, but new is {new.dtype} on {new.device}"
        )


def _row_index(rows: Any, count: int, size: int | None) -> Tensor:
    index = rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))
    if index.numel() and (
        index.dtype is torch.bool or index.is_floating_point() or index.is_complex()
    ):
        raise TypeError(
            f"rows must hold integers, not {index.dtype}; for a mask, pass mask.nonzero()[:, 0]"
        )
    if index.shape != (count,):
        rows_of_new = "the one row" if count == 1 else f"each of the {count} rows"
        raise ValueError(
            f"rows must have one entry for {rows_of_new} of new, but has shape {tuple(index.shape)}"
        )
    index = index.long()
    if size is not None and (bad := ((index < -1) | (index >= size)).nonzero()[:, 0].tolist()):
        value = int(index[bad[0]])
        raise IndexOutOfBoundsError(
            f"rows[{bad[0]}] is {value}, but old has {counted(size, 'row')} ({len(bad)} of "
            f"{counted(count, 'entry')} {plural(len(bad), 'is')} out of range). Mark a row that "
            "has no source with -1.",
            value=value,
            position=(bad[0],),
            size=size,
            count=len(bad),
        )
    return index


def _has_rows(key: str, value: Any, parameter: Tensor) -> bool:
    if not isinstance(value, Tensor) or value.ndim != parameter.ndim:
        return False
    if key in FACTORED_DIMS:
        # Vectors are not factored, and a matrix's column variance has averaged the rows away.
        return parameter.ndim >= 2 and parameter.ndim + FACTORED_DIMS[key] != 0
    return value.shape[1:] == parameter.shape[1:]


def _fresh_value(key: str, group: Mapping[str, Any], new: Tensor) -> Any:
    """What the optimizer itself would start `key` with."""
    if key == "ax":  # ASGD's running average of the parameter
        return new
    start = {"sum": group.get("initial_accumulator_value", 0), "step_size": group.get("lr", 0)}
    value = float(start.get(key, 0))
    return complex(value, value) if new.is_complex() else value


def _take_rows(value: Tensor, index: Tensor, fresh: Any) -> Tensor:
    if value.is_sparse:
        return _take_rows(value.to_dense(), index, fresh).to_sparse(value.sparse_dim())
    index = index.to(value.device)
    kept = index >= 0
    taken = value.new_empty((len(index), *value.shape[1:]))
    taken[:] = fresh
    taken[kept] = value[index[kept]]
    return taken
