"""Whether a parameter's optimizer state fits a shape. Only `.shape` of a value is ever read."""

from __future__ import annotations

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]
Layout = frozenset[str]  # the keys of a parameter's state

# The state tensors of torch.optim that hold one number for each element of their parameter.
ELEMENTWISE_KEYS = frozenset(
    {
        "acc_delta",
        "ax",
        "exp_avg",
        "exp_avg_sq",
        "exp_inf",
        "grad_avg",
        "max_exp_avg_sq",
        "momentum_buffer",
        "prev",
        "square_avg",
        "step_size",
        "sum",
        "variance",
    }
)
# Adafactor's second moments, and the dimension that each has averaged away.
FACTORED_DIMS = {"row_var": -1, "col_var": -2}
_TORCH_KEYS = ELEMENTWISE_KEYS | {"step", "eta", "mu", "mu_product"}
# The moments of bitsandbytes, and the iterate of the schedule-free optimizers.
_OUTSIDE_KEYS = ("state1", "state2", "z")
_ONE_SIDED = re.compile(r"(^|_)(row|col|left|right)(_|$)|_[lrc]$")
_FACTOR_PAIRS = (
    ("row_var", "col_var"),
    ("exp_avg_sq_row", "exp_avg_sq_col"),
    ("exp_avg_sq_r", "exp_avg_sq_c"),
    ("exp_avg_r", "exp_avg_c"),
)


def shape_of(value: Any) -> Shape | None:
    shape = getattr(value, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) else None


@dataclass(frozen=True)
class _Demand:
    """State asks for a parameter of `shape`, but could be derived from any that it `allows`."""

    key: str
    shape: Shape
    allows: Callable[..., bool] | None = None
    stored: tuple[Shape, ...] = ()

    def is_derived_from(self, shape: Shape) -> bool:
        return self.allows is not None and self.allows(shape, *self.stored)


class ShapeRule:
    """Knows what state tensors say about their parameter's shape.

    Each tensor that is known to be elementwise, or that the state shows to be, asks for its own
    shape. Optimizers also factor, project and reshape their state. A demand that no parameter
    meets is dropped if it could have been derived like that from one that nothing else asks for.
    """

    def __init__(self, entries: Iterable[Mapping[str, Any]], shapes: Iterable[Shape]) -> None:
        available = Counter(shapes)
        self._entries = list(entries)  # kept alive, since they are known by their `id`
        layouts: defaultdict[Layout, list[Mapping[str, Any]]] = defaultdict(list)
        for entry in self._entries:
            layouts[frozenset(entry)].append(entry)
        demands: dict[int, list[_Demand]] = {}
        for layout, members in layouts.items():
            stored = list(map(_shapes_in, members))
            elementwise, is_averaged = _elementwise_keys(stored, available), _is_averaged(stored)
            for entry, own in zip(members, stored, strict=True):
                demands[id(entry)] = _demands(own, layout, elementwise, is_averaged)
        dropped = _derived([each[0] for each in demands.values() if each], available)
        self._demands = {
            entry: tuple((demand.key, demand.shape) for demand in own)
            for entry, own in demands.items()
            if own and own[0] not in dropped
        }

    def demands(self, entry: Mapping[str, Any]) -> tuple[tuple[str, Shape], ...]:
        """For one of the entries, the keys that tell its parameter's shape, with that shape."""
        return self._demands.get(id(entry), ())

    def misfit(self, entry: Mapping[str, Any], shape: Shape) -> str | None:
        """Why `entry` cannot belong to a parameter of `shape`, or None if it can."""
        for key, found in self.demands(entry):
            if found != shape:
                return f"{key} has shape {found}, but the parameter has shape {shape}"
        return None


def _demands(
    shapes: dict[str, Shape], layout: Layout, elementwise: set[str], is_averaged: bool
) -> list[_Demand]:
    """Those of one entry, the surest first."""
    exact, derived = [], list(_factored(shapes))
    for key, shape in shapes.items():
        if key == "exp_avg_sq" and is_averaged:
            derived.append(_Demand(key, shape, _is_broadcast, (shape,)))
        elif key in elementwise:
            exact.append(_Demand(key, shape, _excuse(key, layout), (shape,)))
    if not exact:
        if _has_projector(layout):
            return [_Demand(each.key, each.shape, _is_projected, (each.shape,)) for each in derived]
        return derived[:1]
    # AdEMAMix stacks two moments into its `state1`, so `state2` is the surer one.
    first, *others = sorted(exact, key=lambda each: each.key == "state1")
    if "mask" in shapes and len(first.shape) == 1:
        # The moments are of the elements that it picks.
        return [_Demand("mask", shapes["mask"])]
    known = [each for each in others if each.key in ELEMENTWISE_KEYS]
    loose = [each for each in (*others, *derived) if each not in known]
    return [first, *known, *(each for each in loose if not each.is_derived_from(first.shape))]


def _derived(demands: list[_Demand], available: Counter[Shape]) -> set[_Demand]:
    """Those that some parameter of another shape explains."""
    asked = Counter(demand.shape for demand in demands)
    if _spans_parameters(asked, available):
        return set(demands)
    unmet, left = asked - available, available - asked

    def sources(demand: _Demand) -> Iterable[Shape]:
        if demand.allows in (_is_projected, _is_broadcast):
            return available  # if a parameter has its very shape, that is by chance
        return left if demand.shape in unmet else ()

    return {each for each in set(demands) if any(map(each.is_derived_from, sources(each)))}


def _shapes_in(entry: Mapping[str, Any]) -> dict[str, Shape]:
    shapes = {key: shape_of(value) for key, value in entry.items() if isinstance(key, str)}
    return {key: shape for key, shape in shapes.items() if shape is not None}


def _elementwise_keys(entries: list[dict[str, Shape]], available: Counter[Shape]) -> set[str]:
    """Among entries that all have the same keys. Preconditioners and block scales are left out."""
    by_key: defaultdict[str, list[Shape]] = defaultdict(list)
    for entry in entries:
        for key, shape in entry.items():
            if not _ONE_SIDED.search(key):
                by_key[key].append(shape)
    known = [key for key in by_key if key in ELEMENTWISE_KEYS or key in _OUTSIDE_KEYS]
    likely = [key for key, shapes in by_key.items() if _follows_parameters(shapes, available)]
    likely += [key for key in by_key if key not in likely and _is_preconditioned(key, entries)]
    if len({tuple(by_key[key]) for key in likely}) > 1:  # they cannot all be, so ask for proof
        likely = [key for key in likely if _mostly_among(by_key[key], available)]
    if not (known or likely):
        return set()
    surest = max(known or likely, key=lambda key: (Counter(by_key[key]) & available).total())
    return {*known, *(key for key in likely if _mostly_equal(by_key[key], by_key[surest]))}


def _follows_parameters(shapes: list[Shape], available: Counter[Shape]) -> bool:
    dimensions = set(map(len, shapes))
    if min(dimensions) == 1 < max(dimensions):
        return True  # a vector for each bias, and a matrix for each weight
    # Statistics of rows look like biases, and preconditioners like square weights.
    is_ambiguous = all(len(shape) < 2 or shape == shape[:1] * 2 for shape in shapes)
    if is_ambiguous and any(len(shape) > 1 for shape in available):
        return False
    is_scalar = all(math.prod(shape) == 1 for shape in shapes)
    return not is_scalar and _mostly_among(shapes, available)


def _is_preconditioned(key: str, entries: list[dict[str, Shape]]) -> bool:
    """Whether each of its sides has a square matrix beside it, as in Shampoo."""
    shapes = [entry.get(key, ()) for entry in entries]
    if all(shape == shape[:1] * 2 or math.prod(shape) == 1 for shape in shapes):
        return False
    return all((size, size) in entry.values() for entry in entries for size in entry.get(key, ()))


def _mostly_among(shapes: list[Shape], available: Counter[Shape]) -> bool:
    return 2 * (Counter(shapes) & available).total() > len(shapes)


def _mostly_equal(shapes: list[Shape], others: list[Shape]) -> bool:
    return 2 * sum(map(operator.eq, shapes, others)) >= len(shapes)


def _is_averaged(entries: list[dict[str, Shape]]) -> bool:
    """Whether the second moment is kept for each row or tensor, as by NovoGrad."""
    moments = [(entry.get("exp_avg_sq"), entry.get("exp_avg")) for entry in entries]
    is_full = (second and len(second) > 1 and 1 not in second for second, _ in moments)
    return not any(is_full) and any(second != first for second, first in moments)


def _spans_parameters(asked: Counter[Shape], available: Counter[Shape]) -> bool:
    """Whether the state is of a few vectors that each join many parameters, as in fairseq."""
    if not asked or any(len(shape) != 1 for shape in asked) or asked.total() >= available.total():
        return False
    sizes = [math.prod(shape) for shape in available.elements()]
    lengths = [shape[0] for shape in asked.elements()]
    has_matrix = any(len(shape) > 1 for shape in available)
    return has_matrix and max(sizes) < max(lengths) and sum(lengths) <= sum(sizes)


def _has_projector(layout: Layout) -> bool:
    return any("proj" in str(key) for key in layout)


def _excuse(key: str, layout: Layout) -> Callable[..., bool] | None:
    """How an elementwise tensor may come to have another shape than its parameter."""
    if _has_projector(layout):
        return _is_projected
    if key not in ELEMENTWISE_KEYS:
        return _is_rearranged
    if layout <= _TORCH_KEYS:
        return _is_merged_kernel if key == "momentum_buffer" else None
    return _is_reshaped


def _factored(shapes: dict[str, Shape]) -> Iterator[_Demand]:
    """Adafactor's statistics of rows and of columns give the shape together."""
    for row_key, col_key in _FACTOR_PAIRS:
        row, col = shapes.get(row_key), shapes.get(col_key)
        if row and col and len(row) == len(col):
            keeps_dims = not row_key.endswith("_row") and len(row) > 1
            whole = tuple(map(max, row, col)) if keeps_dims else row + col[-1:]
            yield _Demand(f"{row_key} times {col_key}", whole, _is_factored, (row, col))


def _is_factored(shape: Shape, row: Shape, col: Shape) -> bool:
    if len(row) == len(shape):
        return tuple(map(max, row, col)) == shape
    without_one = [shape[:dim] + shape[dim + 1 :] for dim in range(len(shape))]
    is_merged = len(row) == 1 and len(shape) > 2 and row[0] * col[0] == math.prod(shape)
    return is_merged or not Counter([row, col]) - Counter(without_one)


def _is_broadcast(shape: Shape, stored: Shape) -> bool:
    if math.prod(stored) == 1:
        return True
    is_as_deep = len(stored) == len(shape)
    return is_as_deep and all(size in (1, full) for size, full in zip(stored, shape, strict=True))


def _is_projected(shape: Shape, stored: Shape) -> bool:
    """One side is cut down to the rank, or all sides are."""
    if len(shape) < 2 or len(stored) < 2:
        return shape == stored or _is_reshaped(shape, stored)
    if len(stored) == 2:  # some transpose a matrix first, or merge the dimensions of a kernel
        return stored[0] == stored[1] or not {shape[0], math.prod(shape[1:])}.isdisjoint(stored)
    return len(stored) == len(shape) and all(map(operator.le, stored, shape))


def _is_merged_kernel(shape: Shape, stored: Shape) -> bool:
    """As Muon makes a matrix of it."""
    return len(shape) > 2 and stored == (shape[0], math.prod(shape[1:]))


def _is_reshaped(shape: Shape, stored: Shape) -> bool:
    return len(stored) != len(shape) and math.prod(stored) == math.prod(shape)


def _is_rearranged(shape: Shape, stored: Shape) -> bool:
    """Reshaped, transposed, or several moments stacked into one tensor."""
    return _is_reshaped(shape, stored) or shape in (stored[::-1], stored[1:])
