"""Checking indices without moving anything, and the error that a bad one gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard._core import arguments, messages, registration
from numguard._core.messages import Fault
from numguard._core.policy import choose, counts_of, settle_tensor
from numguard._core.router import Call, Inputs, Result, TensorOp
from numguard._text import plural
from numguard._torch.versions import public_op
from numguard.errors import IndexOutOfBoundsError
from numguard.ledger import Policy
from numguard.reasons import OUT_OF_BOUNDS
from numguard.reference import index as reference
from numguard.typing import Values

Index = TypeVar("Index", bound=Values)

READ_MODES = ("raise", "warn", "fill", "clip", "defer")
WRITE_MODES = ("raise", "warn", "drop", "clip", "defer")


class IndexOp(TensorOp):
    """Its faults' values are each index, each size, whether negative ones wrap, and any padding."""

    def settle_marks(self, call: Call, inputs: Inputs, code: int, bad: Tensor) -> None:
        counts = counts_of(code, bad.sum())

        def explain() -> IndexOutOfBoundsError:
            shape, context = self.context(call, inputs)
            fault = Fault.among(context, counts.tolist(), shape, messages.first_marked(bad))
            return self.explain(call.policy.label, fault)

        settle_tensor(call.policy, counts, explain)

    def fill_on_host(self, fill: Any, like: Tensor) -> Tensor:
        """For the extension, which converts only to the common floats by itself."""
        fill = arguments.as_element(self.name, "fill", fill, like.dtype)
        return torch.full((), fill, dtype=like.dtype, device="cpu")

    def explain(self, label: str, fault: Fault) -> IndexOutOfBoundsError:
        *both, wrap, pads, padding = fault.values
        count = len(both) // 2
        pairs = [
            (value, max(size, 0)) for value, size in zip(both[:count], both[count:], strict=True)
        ]
        axis = [
            -size * wrap <= value < size or (pads and value == padding) for value, size in pairs
        ].index(False)
        value, size = pairs[axis]
        if value in (-(2**63), -(2**31)):
            hint = "A NaN or inf that is cast to an integer becomes this: use numguard.to_index."
        elif value < 0 and not wrap:
            hint = (
                "A negative index usually means padding or a failed lookup. Name it in "
                "padding_idx or ignore_index, or pass wrap_negative=True to count from the end."
            )
        elif value == size:
            hint = (
                "It is one past the end: look for counting from 1, or a table that was not resized."
            )
        else:
            hint = "Check that the index was made for this tensor, not an earlier or larger one."
        which = f" of index {axis}" if count > 1 else ""
        return IndexOutOfBoundsError(
            f"{label}: index {value} at position {list(fault.position)}{which} is out of bounds "
            f"for size {size} ({fault.bad} of {fault.total} {plural(fault.bad, 'is')})\n{hint}",
            value=value,
            position=fault.position,
            size=size,
            count=fault.bad,
        )


def shown(
    indices: Inputs, sizes: Sequence[Any], wrap: bool, padding: int | None
) -> tuple[Any, list[Any]]:
    """The context of an `IndexOp`."""
    shape = torch.broadcast_tensors(*(x for x in indices if isinstance(x, Tensor)))[0].shape
    operands = [x.expand(shape) if isinstance(x, Tensor) else x for x in (*indices, *sizes)]
    return shape, [*operands, wrap, padding is not None, padding or 0]


class _Check(IndexOp):
    family, differentiable, modes = "check", False, READ_MODES + WRITE_MODES
    inputs_schema = "Tensor? own_sizes, Tensor[] indices"
    options_schema = "SymInt[] sizes, bool wrap, SymInt? padding"

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        mask = torch.empty(inputs[1].shape, dtype=torch.bool, device=inputs[1].device)
        return mask.new_empty(0), mask if call.with_mask else None

    def compute(self, call: Call, inputs: Inputs) -> Result:
        return self.allocate(call, inputs)[0], super().compute(call, inputs)[1]

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        sizes, *rule = call.options
        return shown(inputs[1:], sizes if inputs[0] is None else inputs[:1], *rule)

    def without_kernels(self, call: Call, inputs: Inputs) -> Result:
        sizes, wrap, padding = call.options
        bounds = [max(size, 0) for size in sizes] if inputs[0] is None else [inputs[0].clamp(min=0)]
        _, moves, bad = reference.resolve(inputs[1:], bounds, wrap, False, padding)
        self.settle_marks(call, inputs, OUT_OF_BOUNDS, bad)
        return inputs[1], moves

    def vmap(self, info: Any, dims: Any, *given: Any) -> Any:
        call, (own, *indices) = self.from_schema(given)
        whole = [
            registration.batch_first(x, dim, info.batch_size)
            for x, dim in zip(indices, dims[1], strict=True)
        ]
        if dims[0] is not None:
            own = own.movedim(dims[0], 0)
            own = own.reshape(len(own), *(1,) * (whole[0].ndim - own.ndim), *own.shape[1:])
        nothing, mask = self.observed(call, [own, *whole])
        return (
            ((nothing, mask), (None, 0)) if call.with_mask else ((nothing, nothing), (None, None))
        )


CHECK = _Check("check_index", "check_indices")


def check(
    indices: Sequence[Tensor],
    sizes: Sequence[int] | Tensor,
    wrap: bool,
    padding: int | None,
    policy: Policy,
    with_mask: bool,
) -> Tensor | None:
    """Acts as the policy says, and returns the mask if it is wanted. `sizes` has an int for each
    index; or, for one index, it is a tensor with a size for each element.
    """
    if not policy.label and not with_mask:
        return None
    listed, own = ((), sizes) if isinstance(sizes, Tensor) else (tuple(sizes), None)
    return CHECK.route(Call((listed, wrap, padding), policy, with_mask), [own, *indices])[1]


def as_sizes(op: str, size: Any, argument: str, tensor: Tensor) -> Tensor:
    """A size for each element of `tensor`, which is the op's `argument`."""
    sizes, shape = arguments.as_integers(op, "size", size), tuple(tensor.shape)
    if arguments.broadcast(shape, sizes.shape) != shape:
        raise ValueError(
            f"{op}: size {tuple(sizes.shape)} does not broadcast to {argument} {shape}"
        )
    return sizes


@public_op
def check_index(
    index: Index,
    size: Values,
    *,
    ignore_index: int | None = None,
    on_bad: Literal["raise", "defer"] = "raise",
    name: str | None = None,
) -> Index:
    """Raise `IndexOutOfBoundsError` unless `0 <= index < size` everywhere.

    Args:
        index: labels, token ids or other integers, of any shape.
        size: an int, or integers that broadcast to the shape of `index`.
        ignore_index: a value that is always allowed.
        on_bad: with `"defer"` it does not wait for a GPU, and `raise_deferred()` raises the error.
        name: a label for the counts in `events()` and for messages.

    Returns:
        `index` itself.

    Example:
        >>> check_index(torch.tensor([2, -100]), 3, ignore_index=-100)
        tensor([   2, -100])
    """
    op, modes = "check_index", ("raise", "defer")
    if on_bad in modes and not is_dynamo_compiling():
        own = None if type(size) is int else size
        if CHECK.native(on_bad, False, name, (size,), False, ignore_index, own, index) is not None:
            return index
    policy, tensor = choose(op, on_bad, name, modes), arguments.as_integers(op, "index", index)
    sizes: Any
    if isinstance(size, (Tensor, list, tuple)) or getattr(size, "ndim", 0) > 0:
        sizes = arguments.to_device(as_sizes(op, size, "index", tensor).long(), tensor.device)
    else:
        sizes = (arguments.as_int(op, "size", size),)
    padding = None if ignore_index is None else arguments.as_int(op, "ignore_index", ignore_index)
    check([tensor], sizes, False, padding, policy, False)
    return index
