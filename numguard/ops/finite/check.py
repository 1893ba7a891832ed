"""`check_finite_` and `all_finite`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numguard import ledger
from numguard._core import gateway, registration
from numguard._core.policy import choose
from numguard._torch import for_ops as internals
from numguard.errors import NonFiniteError
from numguard.ledger import Policy
from numguard.ops.finite import leaves, scan
from numguard.ops.finite.containers import Leaf, Walk
from numguard.ops.finite.report import BadTensor, FiniteReport, unravel
from numguard.ops.finite.scan import Effects, Findings, Rows
from numguard.reference import finite as reference

_OP = "check_finite_"
_MODES = ("raise", "warn", "report", "fill")
_SEPARATOR = "\x1f"


def check_finite_(
    tensors: Any,
    *,
    on_bad: str = "raise",
    fill: float = 0.0,
    found_inf: Tensor | None = None,
    inv_scale: Tensor | None = None,
    name: str | None = None,
    names: Sequence[str] | None = None,
) -> FiniteReport:
    """Look for NaN and inf in everything that `tensors` holds, in one pass.

    Args:
        tensors: a tensor, an array, a module, an optimizer, or any nesting of them.
        on_bad: "raise", "warn" and "report" repair nothing; "fill" writes `fill` in place.
        found_inf: a one-element float32 tensor, set to 1 if anything is bad and never reset.
        inv_scale: a one-element float32 tensor that multiplies every tensor in place. The
            product is what is checked.
        name: a label for messages and the ledger.
        names: the names of the items of a flat list, in place of `[0]`, `[1]` and so on.
    """
    policy = choose(_OP, on_bad, name, _MODES)
    if on_bad in ("report", "warn"):  # these repair nothing, so strict() leaves them alone
        policy = Policy(_OP, policy.label, on_bad)
    effects = scan.LOOK_ONLY
    if found_inf is not None or inv_scale is not None or policy.mode == "fill":
        _require_flag(found_inf, "found_inf")
        _require_flag(inv_scale, "inv_scale")
        filling = (float(fill), policy) if policy.mode == "fill" else (None, None)
        effects = Effects(found_inf, inv_scale, *filling)
    if names is not None and (not isinstance(tensors, (list, tuple)) or len(names) != len(tensors)):
        raise ValueError(f"{_OP}: names needs a list of tensors of the same length")

    eager = internals.is_plain_eager()
    report = _check_flat(tensors, name, names, effects, policy) if eager else None
    if report is None:
        walk = Walk(tensors if names is None else list(zip(names, tensors, strict=True)))
        walk.names = [each or name or "tensor" for each in walk.names]
        if walk.holds_model_state and (on_bad == "fill" or inv_scale is not None):
            raise ValueError(
                f'{_OP}: inv_scale and on_bad="fill" would rewrite the weights, masks and state '
                "of a module or optimizer. Pass the tensors to change, such as the gradients."
            )
        report = _check_walk(walk, effects, policy, eager)
    if eager:
        if found_inf is not None:
            torch.autograd.graph.increment_version(found_inf)
        _announce(policy, report)
    return report


def all_finite(tensors: Any) -> Tensor:
    """A 0-dim bool tensor: whether all that `tensors` holds is finite. Never waits for a GPU."""
    eager = internals.is_plain_eager()
    if eager and (flat := _as_flat(tensors)):
        try:
            return _all_finite_natively(flat)
        except gateway.Unreadable:
            pass
    values = [leaves.dense_values(leaf) for leaf in Walk(tensors).leaves]
    if not values:
        return torch.tensor(True)
    if eager and all(type(each) in gateway.PLAIN_TYPES for each in values):
        return _all_finite(values)
    return _all_finite_op([each.detach() for each in values])


def is_clean(tensor: Tensor) -> bool:
    """`bool(all_finite(tensor))` at the least cost, for callers that have checked the modes."""
    try:
        return is_clean_natively(tensor)
    except gateway.Unreadable:
        with internals.as_outside_a_mode():
            return not scan.read(scan.scan([leaves.dense_values(tensor.detach())]))


def is_clean_natively(tensor: Tensor) -> bool:
    """Raises `Unreadable` where `is_clean` would take the reference."""
    found = scan.scan_natively((tensor,))
    return not (found.read() if isinstance(found, Rows) else found)


def _require_flag(flag: Any, argument: str) -> None:
    if flag is None:
        return
    if not isinstance(flag, Tensor) or flag.dtype is not torch.float32:
        found = flag.dtype if isinstance(flag, Tensor) else type(flag).__name__
        raise TypeError(f"{_OP}: {argument} must be a float32 tensor, not {found}")
    if flag.numel() != 1:
        raise ValueError(f"{_OP}: {argument} must have one element, not shape {tuple(flag.shape)}")


def _as_flat(tensors: Any) -> Sequence[Any]:
    """`tensors` if it may be a flat list of tensors. The extension looks at the rest."""
    if isinstance(tensors, Tensor):
        return (tensors,)
    if type(tensors) in (list, tuple) and tensors and isinstance(tensors[0], Tensor):
        return tensors
    return ()


def _check_flat(
    tensors: Any, name: str | None, names: Sequence[str] | None, effects: Effects, policy: Policy
) -> FiniteReport | None:
    """The common case, with no Python work for each tensor. None if it is not that case."""
    flat = _as_flat(tensors)
    if not flat or type(flat[0]) not in gateway.PLAIN_TYPES:
        return None
    if policy.mode in ("raise", "warn") and not flat[0].is_cpu:
        gateway.refuse_capture(policy, flat[0].device)
    try:
        found = scan.scan_natively(flat, effects)
    except gateway.Unreadable:
        return None
    if effects.inv_scale is not None or effects.fill is not None:
        torch.autograd.graph.increment_version([each for each in flat if each is not None])
    if not found:
        return FiniteReport(len(flat), [])
    if isinstance(tensors, Tensor):
        names = [name or "tensor"]
    return _report([found], flat, names, policy)


def _check_walk(walk: Walk, effects: Effects, policy: Policy, eager: bool) -> FiniteReport:
    kept = [
        (name, leaf)
        for name, leaf in zip(walk.names, walk.leaves, strict=True)
        if not isinstance(leaf, Tensor) or reference.has_floats(leaf)
    ]
    if not kept:
        return FiniteReport(0, [])
    names, originals = [name for name, _ in kept], [leaf for _, leaf in kept]
    values = [leaves.dense_values(leaf, name) for name, leaf in kept]
    writes = effects.inv_scale is not None or effects.fill is not None
    if writes:
        for (name, leaf), tensor in zip(kept, values, strict=True):
            # A finite number needs no repair, so it does not stand in the way of "fill".
            if (
                effects.inv_scale is not None
                or isinstance(leaf, (Tensor, np.ndarray))
                or not np.isfinite(leaf)
            ):
                leaves.require_writable(leaf, name)
            if effects.fill is not None:
                leaves.require_representable(effects.fill, tensor.dtype)
    if not eager:
        return _check_observed(values, names, effects, policy)
    if policy.mode in ("raise", "warn"):
        for device in scan.by_device(values):
            gateway.refuse_capture(policy, device)
    if not writes:
        return _report(scan.scan(values, effects), originals, names, policy)

    # A repeat is replaced by nothing, so that it is scaled, counted and reported once.
    for place in leaves.find_repeats(values, names):
        values[place] = torch.empty(0, device=values[place].device)
    sparse_before = [
        leaf.clone() if _is_sparse(leaf) and effects.fill is not None else leaf  # type: ignore[union-attr]
        for leaf in originals
    ]
    results = scan.scan(values, effects)
    torch.autograd.graph.increment_version(values + [x for x in originals if isinstance(x, Tensor)])
    return _report(results, sparse_before, names, policy)


def _check_observed(
    values: list[Tensor], names: list[str], effects: Effects, policy: Policy
) -> FiniteReport:
    """Under a compiler or transform: torch's own in-place ops, around one op that only reads."""
    distinct: list[Tensor] = []
    if effects.inv_scale is not None or effects.fill is not None:
        for tensor in values:
            if not any(tensor is other for other in distinct):
                distinct.append(tensor)
    if effects.inv_scale is not None:
        for tensor in distinct:
            reference.scale_(tensor, effects.inv_scale)
    detached = [tensor.detach() for tensor in values]
    rows = _check_op(detached, _SEPARATOR.join(names), policy.label, policy.mode)
    if effects.found_inf is not None:
        scan.raise_flag(effects.found_inf, (rows[:, 3] != 0).any())
    if effects.fill is not None:
        for tensor in distinct:
            reference.fill_(tensor, effects.fill)
    layouts = [(tensor.shape, tensor.dtype) for tensor in values]
    return FiniteReport(len(values), _Reader([Rows(rows, range(len(values)))], layouts, names))


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and "sparse" in str(leaf.layout)


def _layout(leaf: Leaf | None) -> Any:
    """What a report needs of a leaf. Only a sparse one is kept alive, for its indices."""
    if type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested:
        return leaf.shape, leaf.dtype
    if leaf is None or _is_sparse(leaf):
        return leaf
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.shape, leaf.dtype
    values = leaves.dense_values(leaf)
    return values.shape, values.dtype


class _Reader:
    """Turns findings into the entries of a report, when the report is first read."""

    def __init__(self, results: list[Findings], layouts: Any, names: Sequence[str] | None) -> None:
        self.results, self.layouts, self.names = results, layouts, names

    def __call__(self) -> list[BadTensor]:
        return [self._describe(*finding) for finding in scan.read(self.results)]

    def _describe(self, place: int, nan: int, posinf: int, neginf: int, first: int) -> BadTensor:
        layout = self.layouts[place]
        if isinstance(layout, Tensor):
            shape, dtype = layout.shape, layout.dtype
            index = leaves.first_sparse_index(layout, reference.is_bad(leaves.dense_values(layout)))
        else:
            shape, dtype = layout
            index = unravel(first, shape)
        name = f"[{place}]" if self.names is None else self.names[place]
        return BadTensor(name, nan, posinf, neginf, index, tuple(shape), dtype)


def _report(
    results: list[Findings], originals: Sequence[Any], names: Sequence[str] | None, policy: Policy
) -> FiniteReport:
    if policy.mode in ("report", "fill") and any(isinstance(each, Rows) for each in results):
        layouts = [_layout(leaf) for leaf in originals]
        return FiniteReport(len(originals), _Reader(results, layouts, names))
    found = scan.read(results)
    bad_layouts = {place: _layout(originals[place]) for place, *_ in found}
    return FiniteReport(len(originals), _Reader([found], bad_layouts, names)())


def _announce(policy: Policy, report: FiniteReport) -> None:
    if policy.mode in ("report", "fill") or report.ok or ledger.switches.muted:
        return
    prefix = "" if policy.label == _OP else f"{policy.label}: "
    message = (
        f"{prefix}{report}\n"
        "To find the op that made them, run the step inside numguard.trace(model)."
    )
    if policy.mode == "raise":
        raise NonFiniteError(message, report=report)
    ledger.warn(message)


def _result_device(tensors: Sequence[Tensor]) -> torch.device:
    return next((each.device for each in tensors if not each.is_cpu), tensors[0].device)


def _all_finite_natively(tensors: Sequence[Tensor]) -> Tensor:
    kernels = gateway.kernels_for(tensors[0])
    verdict = torch.ones((), dtype=torch.bool, device=tensors[0].device)
    kernels.run("scan", None, tensors, None, None, None, None, verdict)
    return verdict


def _all_finite(tensors: Sequence[Tensor]) -> Tensor:
    found_inf = torch.zeros((), dtype=torch.float32, device=_result_device(tensors))
    scan.scan(tensors, Effects(found_inf))
    return found_inf == 0


def _all_finite_vmap(info: Any, in_dims: Any, tensors: list[Tensor]) -> tuple[Tensor, int]:
    verdict = torch.ones(info.batch_size, dtype=torch.bool, device=_result_device(tensors))
    for tensor, dim in zip(tensors, in_dims[0], strict=True):
        bad = reference.is_bad(registration.batch_first(tensor, dim, info.batch_size))
        verdict = verdict & ~bad[..., None].flatten(1).any(1).to(verdict.device)
    return verdict, 0


def _check_kernel(tensors: list[Tensor], names: str, label: str, mode: str) -> Tensor:
    policy = Policy(_OP, label, mode)
    results = scan.scan(tensors)
    if mode in ("raise", "warn"):
        _announce(policy, _report(results, tensors, names.split(_SEPARATOR), policy))
    rows = torch.zeros((len(tensors), 4), dtype=torch.int64, device=_result_device(tensors))
    for result in results:
        if not isinstance(result, Rows):
            for place, *counts, first in result:
                rows[place] = torch.tensor([*counts, reference.LAST_INDEX - first])
        elif len(result.places) == len(tensors):
            rows = result.rows
        else:
            for place, row in zip(result.places, result.rows, strict=True):
                rows[place] = row
    if mode == "fill":
        scan.count_filled(policy, rows)
    return rows


def _check_vmap(info: Any, in_dims: Any, tensors: list[Tensor], *rest: str) -> tuple[Tensor, None]:
    whole = [x if d is None else x.movedim(d, 0) for x, d in zip(tensors, in_dims[0], strict=True)]
    return _check_op(whole, *rest), None


_all_finite_op = registration.define(
    "all_finite(Tensor[] tensors) -> Tensor",
    _all_finite,
    lambda tensors: torch.empty((), dtype=torch.bool, device=_result_device(tensors)),
    vmap=_all_finite_vmap,
)
_check_op: Callable[..., Tensor] = registration.define(
    "check_finite(Tensor[] tensors, str names, str label, str mode) -> Tensor",
    _check_kernel,
    lambda tensors, *_: torch.empty(
        (len(tensors), 4), dtype=torch.int64, device=_result_device(tensors)
    ),
    checks=True,
    vmap=_check_vmap,
)
