"""Checking indices without moving anything, and the error that a bad one gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments, gateway, messages, registration
from numguard._core.policy import counts_of, settle, settle_tensor
from numguard._torch import for_ops as internals
from numguard.errors import IndexOutOfBoundsError
from numguard.ledger import Policy
from numguard.reasons import OUT_OF_BOUNDS
from numguard.reference import index as reference

# An int for each index; or, for one index, a tensor with a size for each element.
Sizes = Sequence[int] | Tensor


def check_index(
    index: Any, size: Any, *, ignore_index: int | None = None, name: str | None = None
) -> Any:
    """Raise `IndexOutOfBoundsError` unless `0 <= index < size` everywhere. Returns `index`.

    `size` is an int, or a tensor that broadcasts to the shape of `index`.
    """
    op = "check_index"
    tensor = arguments.as_integers(op, "index", index)
    sizes: Sizes
    if isinstance(size, (Tensor, list, tuple)) or getattr(size, "ndim", 0) > 0:
        sizes = arguments.as_integers(op, "size", size).long()
        if arguments.broadcast(tensor.shape, sizes.shape) != tuple(tensor.shape):
            raise ValueError(
                f"{op}: size {tuple(sizes.shape)} does not broadcast to index {tuple(tensor.shape)}"
            )
        sizes = sizes.to(tensor.device)
    else:
        sizes = (arguments.as_int(op, "size", size),)
    padding = None if ignore_index is None else arguments.as_int(op, "ignore_index", ignore_index)
    check([tensor], sizes, False, padding, Policy(op, name or op, "raise"), False)
    return index


def check(
    indices: Sequence[Tensor],
    sizes: Sizes,
    wrap: bool,
    padding: int | None,
    policy: Policy | None,
    with_mask: bool,
) -> Tensor | None:
    """Raise, warn or count as the policy says. Returns the mask, if it is wanted."""
    if policy is None and not with_mask:
        return None
    if (
        internals.is_plain_eager()
        and type(indices[0]) in gateway.PLAIN_TYPES
        and not indices[0].is_meta
    ):
        return check_now(indices, sizes, wrap, padding, policy, with_mask)
    listed, own = ((), sizes) if isinstance(sizes, Tensor) else (sizes, None)
    mask = _check_op(
        indices, listed, own, wrap, padding, with_mask, *registration.pack_policy(policy)
    )
    return mask if with_mask else None


def check_now(
    indices: Sequence[Tensor],
    sizes: Sizes,
    wrap: bool,
    padding: int | None,
    policy: Policy | None,
    with_mask: bool,
) -> Tensor | None:
    """`check`, for real tensors."""
    mask = empty_mask(indices[0]) if with_mask else None
    bound = sizes if isinstance(sizes, Tensor) else tuple(sizes)
    try:
        counts = gateway.kernels_for(indices[0]).run(
            "check_indices", policy, indices, bound, wrap, padding, mask
        )
    except gateway.Unreadable:
        _, moves, bad = reference.resolve(indices, _each(sizes), wrap, False, padding)
        if policy is not None:
            found = counts_of(OUT_OF_BOUNDS, bad.sum())
            settle_tensor(policy, found, lambda: error(policy.label, indices, sizes, wrap, padding))
        return None if mask is None else mask.copy_(moves)
    if counts is not None and policy is not None:
        settle(policy, counts, lambda: error(policy.label, indices, sizes, wrap, padding))
    return mask


def empty_mask(index: Tensor) -> Tensor:
    return torch.empty(index.shape, dtype=torch.bool, device=index.device)


def error(
    label: str, indices: Sequence[Tensor], sizes: Sizes, wrap: bool, padding: int | None
) -> IndexOutOfBoundsError:
    bounds = _each(sizes)
    by_axis = [
        reference.resolve([index], [size], wrap, False, padding).bad
        for index, size in zip(indices, bounds, strict=True)
    ]
    bad = torch.stack(by_axis).any(0)
    position, count = messages.first_index(bad), int(bad.sum())
    axis = next(axis for axis, marks in enumerate(by_axis) if marks[position])
    value, bound = int(indices[axis][position]), bounds[axis]
    size = int(bound.expand(bad.shape)[position]) if isinstance(bound, Tensor) else bound
    if value in (-(2**63), -(2**31)):
        hint = "A NaN or inf that is cast to an integer becomes this: use numguard.to_index."
    elif value < 0 and not wrap:
        hint = (
            "A negative index usually means padding or a failed lookup. Name it in padding_idx or "
            "ignore_index, or pass wrap_negative=True to count from the end."
        )
    elif value == size:
        hint = "It is one past the end: look for counting from 1, or a table that was not resized."
    else:
        hint = (
            "Check that the index was made for this tensor, and not for an earlier or larger one."
        )
    which = f" of index {axis}" if len(indices) > 1 else ""
    return IndexOutOfBoundsError(
        f"{label}: index {value} at position {list(position)}{which} is out of bounds for size "
        f"{size} "
        f"({count} of {bad.numel()} are)\n{hint}",
        value=value,
        position=position,
        size=size,
        count=count,
    )


def _each(sizes: Sizes) -> Sequence[int | Tensor]:
    return [sizes.clamp(min=0)] if isinstance(sizes, Tensor) else [max(size, 0) for size in sizes]


def _check_kernel(
    indices: list[Tensor],
    sizes: list[int],
    own: Tensor | None,
    wrap: bool,
    padding: int | None,
    with_mask: bool,
    *policy: str,
) -> Tensor:
    mask = check_now(
        indices,
        sizes if own is None else own,
        wrap,
        padding,
        registration.unpack_policy(policy),
        with_mask,
    )
    return registration.no_mask(indices[0]) if mask is None else mask


def _check_fake(
    indices: list[Tensor], sizes: Any, own: Any, wrap: bool, padding: Any, with_mask: bool, *_: str
) -> Tensor:
    return empty_mask(indices[0]) if with_mask else registration.no_mask(indices[0])


def _check_vmap(
    info: Any, dims: Any, indices: list[Tensor], sizes: Any, own: Tensor | None, *rest: Any
) -> tuple[Tensor, int | None]:
    whole = [
        registration.batch_first(x, dim, info.batch_size)
        for x, dim in zip(indices, dims[0], strict=True)
    ]
    if own is not None and dims[2] is not None:
        own = own.movedim(dims[2], 0)
        own = own.reshape(len(own), *(1,) * (whole[0].ndim - own.ndim), *own.shape[1:])
    with_mask = rest[2]
    return _check_op(whole, sizes, own, *rest), 0 if with_mask else None


_check_op = registration.define(
    "check_indices(Tensor[] indices, SymInt[] sizes, Tensor? own_sizes, bool wrap, SymInt? "
    "padding, "
    "bool with_mask, str op, str label, str on_bad) -> Tensor",
    _check_kernel,
    _check_fake,
    checks=True,
    vmap=_check_vmap,
)
