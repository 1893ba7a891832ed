"""Whether a parameter's optimizer state fits a shape. Only `.shape` of a value is ever read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

Shape = tuple[int, ...]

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


def shape_of(value: Any) -> Shape | None:
    shape = getattr(value, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) else None


def factored_shape(key: str, shape: Shape) -> Shape | None:
    """The shape of Adafactor's `key` for a parameter of `shape`; vectors are not factored."""
    if len(shape) < 2:
        return None
    factored = list(shape)
    factored[FACTORED_DIMS[key]] = 1
    return tuple(factored)


class ShapeRule:
    """Knows which state tensors must have their parameter's shape.

    For an optimizer from outside torch this is learnt: a key counts if most of its tensors have
    the shape of some parameter. Preconditioners and quantisation tables then raise no alarm.
    """

    def __init__(self, entries: Iterable[Mapping[str, Any]], shapes: Iterable[Shape]) -> None:
        seen: defaultdict[str, Counter[Shape]] = defaultdict(Counter)
        for entry in entries:
            for key, value in entry.items():
                if shape := shape_of(value):
                    seen[key][shape] += 1
        available = Counter(shapes)
        self._elementwise = ELEMENTWISE_KEYS | {
            key for key, counts in seen.items() if 2 * (counts & available).total() > counts.total()
        }

    def demands(self, entry: Mapping[str, Any]) -> tuple[tuple[str, Shape], ...]:
        """The keys of `entry` that say something about its parameter's shape, with their shapes."""
        return tuple(
            (key, shape)
            for key, value in entry.items()
            if (key in self._elementwise or key in FACTORED_DIMS)
            and (shape := shape_of(value)) is not None
        )

    def misfit(self, entry: Mapping[str, Any], shape: Shape) -> str | None:
        """Why `entry` cannot belong to a parameter of `shape`, or None if it can."""
        for key, found in self.demands(entry):
            if found != (factored_shape(key, shape) if key in FACTORED_DIMS else shape):
                return f"{key} has shape {found}, but the parameter has shape {shape}"
        return None
