"""The values on which torch's CUDA kernels assert, checked before they can.

A failed assert ends the CUDA context, and names neither the value nor the line. Each rule here is
a function with an op's own signature, which lists what the op demands of its operands' values. It
lists nothing if torch refuses the call for its shapes, dtypes or devices, or never reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._torch import for_ops, for_tracing
from numguard.tracing.asserts import indices, labels, offsets, probabilities
from numguard.tracing.asserts.demands import Demands, Violation, first_violation, kernel_passes

__all__ = ["AssertRule", "Violation", "rule_for"]

# By an op's name, which also stands for its in-place form, or by `name.overload`.
RULES: dict[str, Callable[..., Demands]] = {
    **indices.RULES,
    **labels.RULES,
    **offsets.RULES,
    **probabilities.RULES,
}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class AssertRule:
    """The check of one op, for use inside a dispatch mode's handler."""

    def __init__(self, demands: Callable[..., Demands]) -> None:
        self._list_demands = demands

    def violation(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Violation | None:
        """The first bad value of this call. A healthy call waits for a GPU once."""
        try:
            demands = self._demands(args, kwargs)
            if not demands or _is_captured(demands):
                return None
            # A mode further down, such as a fake one, must not be the one to allocate for a kernel.
            if not for_tracing.active_modes() and kernel_passes(demands):
                return None
            with for_tracing.unobserved():
                if not _are_real([*args, *kwargs.values()]):
                    return None
                return first_violation(demands)
        except Exception:  # a malformed call or a full device, which the op itself will report
            return None

    def guarded(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The operands whose values `violation` reads."""
        try:
            demands = self._demands(args, kwargs)
        except Exception:
            return []
        return list({id(each.tensor): each.tensor for each in demands}.values())

    def _demands(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Demands:
        # Even to compare a fake tensor's sizes would leave a guard on them.
        if type(args[0]) in _PLAIN_TYPES or _are_real(args[:1]):
            return self._list_demands(*args, **kwargs)
        return ()


def rule_for(op: Any) -> AssertRule | None:
    """The rule of an `OpOverload`, or None if no value can make it assert."""
    schema = for_tracing.schema_of(op)
    if schema is None or not schema.name.startswith("aten::"):
        return None
    name = schema.name.removeprefix("aten::").removesuffix("_")
    demands = RULES.get(f"{name}.{schema.overload_name or 'default'}") or RULES.get(name)
    return AssertRule(demands) if demands else None


def _is_captured(demands: Demands) -> bool:
    """Whether a CUDA graph is being recorded, which a wait would ruin."""
    for each in demands:
        if each.tensor.is_cuda:
            return torch.cuda.is_current_stream_capturing()
    return False


def _are_real(values: Sequence[Any]) -> bool:
    """Whether torch's own kernels will run on these, and not a subclass's or none at all."""
    for each in values:
        if isinstance(each, (list, tuple)) and not _are_real(each):
            return False
        if isinstance(each, Tensor) and (
            each.is_nested or not for_ops.has_values(each) or for_tracing.unwrap(each) is not each
        ):
            return False
    return True
