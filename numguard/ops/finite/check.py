"""`check_finite_` and `all_finite`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from numguard import ledger
from numguard._core import arguments, deferred, gateway, registration
from numguard._core.arrays import dense_values, require_writable
from numguard._core.policy import choose, require_no_capture
from numguard._core.router import Op
from numguard._torch import for_ops as internals
from numguard._torch.versions import increment_version, public_op
from numguard._trees import Walk
from numguard.errors import NonFiniteError
from numguard.ledger import Policy
from numguard.ops.finite import naming, scan, writes
from numguard.ops.finite.report import FiniteReport
from numguard.ops.finite.scan import Effects, Part, Rows
from numguard.reasons import REASONS
from numguard.reference import finite as reference
from numguard.reference.sparse import is_sparse
from numguard.typing import OnNonFinite

_OP = "check_finite_"
_SEPARATOR = "\x1f"
_LOOK_ONLY = Effects(Policy(_OP, "", "report"))


@public_op
def check_finite_(
    tensors: Any,
    *,
    on_bad: OnNonFinite = "raise",
    fill: float = 0.0,
    found_inf: Tensor | None = None,
    inv_scale: Tensor | None = None,
    name: str | None = None,
    names: Sequence[str] | None = None,
) -> FiniteReport:
    """Look for NaN and inf in everything that `tensors` holds, in one pass.

    Args:
        tensors: a tensor, an array, a module, an optimizer, or any nesting of them.
        on_bad: `"raise"` raises `NonFiniteError`, `"warn"` warns, `"report"` only returns, and
            `"defer"` leaves the error to `raise_deferred()`. `"fill"` overwrites in place.
        fill: what `"fill"` writes.
        found_inf: a one-element float32 tensor, set to 1 if anything is bad and never reset.
        inv_scale: a one-element float32 tensor that multiplies every tensor in place, also in a
            call that then raises. The product is what is checked.
        name: a label for the counts in `events()` and for messages.
        names: the names of the items of a flat list, in place of `[0]`, `[1]` and so on.

    Returns:
        A `FiniteReport`, which is true if all is finite.

    Example:
        >>> print(check_finite_({"rays": torch.tensor([1.0, torch.inf])}, on_bad="report"))
        1 of 1 tensor is not finite
          rays   float32 (2,)   1 +inf   first at [1]
    """
    if not is_dynamo_compiling():
        tensors = list(tensors) if type(tensors) is GeneratorType else tensors
        result = _CHECK.native(on_bad, False, name, tensors, names, fill, found_inf, inv_scale)
        if result is not None:
            checked, found, known = result
            report = FiniteReport(
                checked, partial(naming.describe_scan, found, name) if found else []
            )
            if known:
                _conclude(_CHECK.choose(on_bad, name), report, known)
            return report
    effects = Effects(_CHECK.choose(on_bad, name), float(fill), found_inf, inv_scale)
    _require_flag(found_inf, "found_inf")
    _require_flag(inv_scale, "inv_scale")
    if names is not None and (not isinstance(tensors, (list, tuple)) or len(names) != len(tensors)):
        raise ValueError(f"{_OP}: names needs a list of tensors of the same length")
    walk = Walk(
        tensors if names is None else list(zip(names, tensors, strict=True)), None, name or "tensor"
    )
    if walk.holds_model_state and (on_bad == "fill" or inv_scale is not None):
        raise ValueError(
            f'{_OP}: inv_scale and on_bad="fill" would rewrite the weights, masks and state '
            "of a module or optimizer. Pass the tensors to change, such as the gradients."
        )
    kept = [
        k for k, x in enumerate(walk.leaves) if not isinstance(x, Tensor) or reference.has_floats(x)
    ]
    paths, originals = [walk.paths[k] for k in kept], [walk.leaves[k] for k in kept]
    values = [dense_values(leaf, path) for path, leaf in zip(paths, originals, strict=True)]
    for path, leaf, tensor in zip(paths, originals, values, strict=True) if effects.writes else ():
        # A finite number needs no repair, so it does not stand in the way of "fill".
        if inv_scale is not None or isinstance(leaf, (Tensor, np.ndarray)) or not np.isfinite(leaf):
            require_writable(leaf, path)
        if effects.policy.mode == "fill":
            arguments.as_finite_fill(_OP, effects.fill, tensor.dtype)
    if not kept:
        return FiniteReport(0, [])
    if internals.is_plain_eager():
        return _check_eagerly(values, originals, paths, effects)
    return _check_observed(values, paths, effects)


@public_op
def all_finite(tensors: Any) -> Tensor:
    """Whether everything that `tensors` holds is finite. It never waits for a GPU.

    Args:
        tensors: a tensor, an array, a module, an optimizer, or any nesting of them.

    Returns:
        A bool tensor with no dimensions, on the GPU if any of `tensors` is there.

    Example:
        >>> all_finite([torch.ones(3), {"loss": torch.tensor(torch.nan)}])
        tensor(False)
    """
    if not is_dynamo_compiling():
        tensors = list(tensors) if type(tensors) is GeneratorType else tensors
        verdict = _ALL_FINITE.native("report", False, None, tensors)
        if verdict is not None:
            return verdict
    values = [dense_values(leaf).detach() for leaf in Walk(tensors).leaves]
    if not values:
        return torch.ones((), dtype=torch.bool)
    return _all_finite(values) if internals.is_plain_eager() else _all_finite_op(values)


def is_clean(tensor: Tensor) -> bool:
    """`bool(all_finite(tensor))` at the least cost, for callers that have checked the modes."""
    result = _CHECK.native_forward(0, "report", False, None, tensor, None, 0.0, None, None)
    if result is not None:
        return not (result[1] and result[1].findings())
    with internals.as_outside_a_mode():
        return not scan.read(scan.scan(_CHECK, [dense_values(tensor.detach())], _LOOK_ONLY))


class _Check(Op):
    family, modes = "check_finite", ("raise", "warn", "report", "fill", "defer")

    def choose(self, on_bad: str, name: str | None) -> Policy:
        policy = choose(_OP, on_bad, name, self.modes)
        # The others repair nothing, so strict() leaves them alone.
        return policy if on_bad == "fill" else policy._replace(mode=on_bad)

    def deferred_error(self, label: str, *kept: Any) -> NonFiniteError:
        *_, ticket, findings = kept
        found = gateway.call("deferred_scan", ticket)
        bad = naming.describe_scan(found, None if label == _OP else label, findings)
        return _error(label, FiniteReport(found.checked if found else len(bad), bad))


class _AllFinite(Op):
    family, modes = "all_finite", ("report",)


def _check_eagerly(
    values: list[Tensor], originals: Sequence[Any], paths: Sequence[Any], effects: Effects
) -> FiniteReport:
    """`values` are the dense tensors in which `originals` keep their numbers."""
    policy = effects.policy
    for device in scan.by_device(values) if policy.waits else ():
        require_no_capture(policy, device)
    # A repeat is replaced by nothing, so that it is scaled, counted and reported once.
    for place in writes.find_repeats(values, paths) if effects.writes else ():
        values[place] = torch.empty(0, device=values[place].device)
    before = [x.clone() if policy.mode == "fill" and is_sparse(x) else x for x in originals]
    parts = scan.scan(
        _CHECK, values, effects, list(map(str, paths)) if policy.mode == "defer" else None
    )
    changed = [*(originals if effects.writes else ()), effects.found_inf]
    increment_version([x for x in changed if isinstance(x, Tensor)])
    report = naming.report_of(parts, before, paths)
    _conclude(policy, report, sum(part.known for part in parts))
    return report


def _check_observed(values: list[Tensor], paths: Sequence[Any], effects: Effects) -> FiniteReport:
    """torch's own in-place ops, around one op that only reads."""
    distinct = [
        x for k, x in enumerate(values) if effects.writes and not any(x is y for y in values[:k])
    ]
    if effects.inv_scale is not None:
        # All are read before any is written, so that two views of one tensor scale it once.
        products = [reference.scaled(x, effects.inv_scale) for x in distinct]
        for tensor, product in zip(distinct, products, strict=True):
            tensor.copy_(product)
    names = [path.__str__() for path in paths]
    rows = _check_op(effects.policy, [x.detach() for x in values], _SEPARATOR.join(names))
    if effects.found_inf is not None:
        scan.raise_flag(effects.found_inf, (rows[:, 3] != 0).any())
    for tensor in distinct if effects.policy.mode == "fill" else ():
        reference.fill_(tensor, effects.fill)
    parts = [Part(range(len(values)), Rows(rows), 0)]
    return FiniteReport(
        len(values), naming.Reader(parts, [(x.shape, x.dtype) for x in values], names)
    )


def _require_flag(flag: Any, argument: str) -> None:
    if flag is None:
        return
    if not isinstance(flag, Tensor) or flag.dtype is not torch.float32:
        found = flag.dtype if isinstance(flag, Tensor) else type(flag).__name__
        raise TypeError(f"{_OP}: {argument} must be a float32 tensor, not {found}")
    if flag.numel() != 1:
        raise ValueError(f"{_OP}: {argument} must have one element, not shape {tuple(flag.shape)}")


def _conclude(policy: Policy, report: FiniteReport, known: int) -> None:
    """`known` counts the bad elements that no GPU has counted or deferred by itself."""
    if ledger.switches.muted or not (not report.ok if policy.waits else known):
        return
    if policy.mode == "raise":
        raise _error(policy.label, report)
    if policy.mode == "warn":
        ledger.warn(str(_error(policy.label, report)))
    elif policy.mode == "defer":
        deferred.keep(lambda: _error(policy.label, report))
    elif policy.mode == "fill":
        ledger.record(policy, [known] + [0] * (len(REASONS) - 1))


def _error(label: str, report: FiniteReport) -> NonFiniteError:
    prefix = "" if label == _OP else f"{label}: "
    advice = "To find the op that made them, run the step inside numguard.trace(model)."
    return NonFiniteError(f"{prefix}{report}\n{advice}", report=report)


def _result_device(tensors: Sequence[Tensor]) -> torch.device:
    return next((each.device for each in tensors if not each.is_cpu), tensors[0].device)


def _all_finite(tensors: Sequence[Tensor]) -> Tensor:
    found_inf = torch.zeros((), dtype=torch.float32, device=_result_device(tensors))
    scan.scan(_CHECK, tensors, _LOOK_ONLY._replace(found_inf=found_inf))
    return found_inf == 0


def _all_finite_vmap(info: Any, in_dims: Any, tensors: list[Tensor]) -> tuple[Tensor, int]:
    verdict = torch.ones(info.batch_size, dtype=torch.bool, device=_result_device(tensors))
    for tensor, dim in zip(tensors, in_dims[0], strict=True):
        bad = reference.is_bad(registration.batch_first(tensor, dim, info.batch_size))
        verdict = verdict & ~bad[..., None].flatten(1).any(1).to(verdict.device)
    return verdict, 0


def _check_kernel(tensors: list[Tensor], joined: str, label: str, mode: str) -> Tensor:
    policy, names = Policy(_OP, label, mode), joined.split(_SEPARATOR)
    looking = policy._replace(mode="report") if mode == "fill" else policy
    parts = scan.scan(_CHECK, tensors, Effects(looking), names)
    _conclude(looking, naming.report_of(parts, tensors, names), sum(part.known for part in parts))
    rows = scan.as_rows(parts, len(tensors), _result_device(tensors))
    if mode == "fill":
        scan.count_filled(policy, rows)
    return rows


def _check_vmap(
    info: Any, in_dims: Any, tensors: list[Tensor], names: str, *strings: str
) -> tuple[Tensor, None]:
    whole = [x if d is None else x.movedim(d, 0) for x, d in zip(tensors, in_dims[0], strict=True)]
    return _check_op(Policy(_OP, *strings), whole, names), None


_CHECK, _ALL_FINITE = _Check(_OP), _AllFinite("all_finite")
_all_finite_op = registration.define(
    "all_finite",
    "(Tensor[] tensors) -> Tensor",
    _all_finite,
    lambda tensors: torch.empty((), dtype=torch.bool, device=_result_device(tensors)),
    vmap=_all_finite_vmap,
)
_check_op: Any = registration.ByPolicy(
    "check_finite",
    "Tensor[] tensors, str names",
    "Tensor",
    _check_kernel,
    lambda tensors, *_: torch.empty(
        (len(tensors), 4), dtype=torch.int64, device=_result_device(tensors)
    ),
    vmap=_check_vmap,
)
