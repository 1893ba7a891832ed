"""The error of a math op: what, where, which value, how many, and what to try."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from numguard.ops.finite.report import unravel
from numguard.reasons import NONFINITE_INPUT, REASONS

HOW_TO_REPAIR = 'If that is expected, on_bad="fill" repairs it, and return_mask=True says where.'
_LONGEST_VECTOR = 8


def first_index(marks: Tensor) -> tuple[int, ...]:
    """Of the first true element in row-major order."""
    return unravel(int(marks.reshape(-1).to(torch.uint8).argmax()), marks.shape)


def show(values: Tensor) -> str:
    if values.ndim == 0:
        return f"{values.item():.7g}"
    more = ", ..." if len(values) > _LONGEST_VECTOR else ""
    return f"({', '.join(map(show, values[:_LONGEST_VECTOR]))}{more})"


def describe(
    label: str, unit: str, codes: Tensor, operands: Sequence[tuple[str, Tensor]], hint: str
) -> str:
    counts = torch.bincount(codes.reshape(-1), minlength=len(REASONS) + 1).tolist()[1:]
    causes = ", ".join(
        f"{count} {reason}" for reason, count in zip(REASONS, counts, strict=True) if count
    )
    index = first_index(codes != 0)
    values = ", ".join(f"{name} = {show(tensor[index])}" for name, tensor in operands)
    lines = [
        f"{label}: {sum(counts)} of {codes.numel()} {unit}s {'is' if sum(counts) == 1 else 'are'} "
        f"invalid ({causes})",
        f"  first at {list(index)}: {values}",
    ]
    if counts[NONFINITE_INPUT - 1]:
        lines.append(
            "To find the op that made the NaN or inf, run the step inside numguard.trace(model)."
        )
    if sum(counts) > counts[NONFINITE_INPUT - 1]:
        lines.append(hint)
    return "\n".join(lines)
