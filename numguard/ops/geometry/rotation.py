"""Conversions between axis-angle vectors, quaternions and matrices, and the angle between two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import arguments
from numguard._core.math_op import MathOp
from numguard._core.messages import HOW_TO_REPAIR
from numguard._core.router import Call, Inputs, Options, Result
from numguard._torch.versions import public_op
from numguard.ops.linalg import small
from numguard.reference import rotation as reference
from numguard.reference.outcome import Outcome, arithmetic_type
from numguard.typing import MaybeMasked, OnBad, Values

Form = tuple[int, ...]
_AXIS_ANGLE, _QUATERNION, _MATRIX = (3,), (4,), (3, 3)
_TOO_LARGE = f"Its numbers are far too large for a rotation. {HOW_TO_REPAIR}"
_NO_ROTATION = f"A mirror or a singular matrix is no rotation: check its axes. {HOW_TO_REPAIR}"


class _Rotation(MathOp):
    """The Python half of a rule of a fixed width. All inputs have the same one of its `forms`."""

    family, unit = "fixed", "rotation"

    def __init__(
        self, stem: str, shown: Sequence[str], forms: Sequence[Form], result: Form, hint: str
    ) -> None:
        self.rule, self.shown, self.hint = stem, shown, hint
        self.forms, self.result, self._reference = forms, result, getattr(reference, stem)
        self.inputs_schema = ", ".join(f"Tensor {each}" for each in shown)
        super().__init__(f"safe_{stem}")

    def tidy(self, options: Options, inputs: Inputs) -> tuple[Options, Inputs]:
        numpy = arguments.wants_numpy(*inputs)
        named: dict[str, Tensor] = {}
        for argument, given in zip(self.shown, inputs, strict=True):
            first = named.get(self.shown[0])
            if given is None and first is not None:
                given = self._identity_like(first)
            x = named[argument] = arguments.as_floats(self.name, argument, given, numpy)
            forms = self.forms if first is None else [self._form(first)]
            arguments.require_shape(self.name, argument, x, forms)
        first, last = named[self.shown[0]], named[self.shown[-1]]
        arguments.require_broadcast(self.name, self.shown, first, last)
        arguments.require_same_device(self.name, **named)
        dtype = torch.promote_types(first.dtype, last.dtype)
        return options, [x.to(dtype) for x in named.values()]

    def _form(self, x: Tensor) -> Form:
        return self.forms[0] if x.shape[-1] == self.forms[0][-1] else self.forms[-1]

    def _identity_like(self, x: Tensor) -> Tensor:
        identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
        return identity[0] if self._form(x) == _QUATERNION else identity

    def context(self, call: Call, inputs: Inputs) -> tuple[Sequence[int], Sequence[Any]]:
        whole, dims = torch.broadcast_tensors(*inputs), len(self._form(inputs[0]))
        return whole[0].shape[:-dims], whole

    def allocate(self, call: Call, inputs: Inputs) -> Result:
        batch = tuple(self.context(call, inputs)[0])
        value = inputs[0].new_empty(batch + self.result)
        return value, value.new_empty(batch, dtype=torch.bool) if call.with_mask else None

    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        dtype = inputs[0].dtype
        found = self._reference(*[x.to(arithmetic_type(dtype)) for x in inputs], call.wanted)
        return found._replace(value=found.value.to(dtype))

    def reach(self, call: Call, marks: Tensor, inputs: Inputs, place: int) -> Tensor:
        x, dims = inputs[place], len(self._form(inputs[place]))
        by_rotation = marks
        for _ in self.result:
            by_rotation = by_rotation.any(-1)
        batch = tuple(x.shape[:-dims])
        return by_rotation.sum_to_size(batch).reshape(batch + (1,) * dims) != 0


class _NearestRotation(_Rotation):
    def reference(self, call: Call, inputs: Inputs) -> Outcome:
        dtype = inputs[0].dtype
        found = reference.nearest_rotation(inputs[0].to(arithmetic_type(dtype)), small.svd)
        return found._replace(value=found.value.to(dtype))

    def uses_a_series(self, inputs: Inputs) -> bool:
        return True


_NEAREST_ROTATION = _NearestRotation(
    "nearest_rotation",
    ["matrix"],
    [_MATRIX],
    _MATRIX,
    "Several rotations are equally near, as for points on one line or a pure mirror. "
    f"{HOW_TO_REPAIR}",
)
_AXIS_ANGLE_TO_MATRIX = _Rotation(
    "axis_angle_to_matrix", ["axis_angle"], [_AXIS_ANGLE], _MATRIX, _TOO_LARGE
)
_MATRIX_TO_AXIS_ANGLE = _Rotation(
    "matrix_to_axis_angle", ["matrix"], [_MATRIX], _AXIS_ANGLE, _NO_ROTATION
)
_MATRIX_TO_QUATERNION = _Rotation(
    "matrix_to_quaternion", ["matrix"], [_MATRIX], _QUATERNION, _NO_ROTATION
)
_QUATERNION_TO_MATRIX = _Rotation(
    "quaternion_to_matrix",
    ["quaternions"],
    [_QUATERNION],
    _MATRIX,
    f"A zero quaternion is no rotation: the identity is (1, 0, 0, 0). {HOW_TO_REPAIR}",
)
_ROTATION_ANGLE = _Rotation(
    "rotation_angle",
    ["a", "b"],
    [_MATRIX, _QUATERNION],
    (),
    f"One is no rotation, or the angle is 0 or pi, where it has no gradient. {HOW_TO_REPAIR}",
)


@public_op
def safe_axis_angle_to_matrix(
    axis_angle: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """Rotation matrices from axis-angle vectors, with the true gradient at and near the identity.

    A vector that is not finite gives the identity.

    Args:
        axis_angle: `(..., 3)`, along the axis, and as long as the angle in radians.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each rotation, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Matrices `(..., 3, 3)` that rotate column vectors; with `return_mask`, `(matrices, mask)`.

    Example:
        >>> vector = torch.zeros(3, requires_grad=True)
        >>> torch.autograd.grad(safe_axis_angle_to_matrix(vector)[1, 0], vector)[0].tolist()
        [0.0, 0.0, 1.0]
    """
    return _AXIS_ANGLE_TO_MATRIX.enter(None, on_bad, return_mask, name, axis_angle)


@public_op
def safe_matrix_to_axis_angle(
    matrix: Values, *, on_bad: OnBad = "fill", return_mask: bool = False, name: str | None = None
) -> MaybeMasked:
    """Axis-angle vectors from rotation matrices, accurate at the identity and at half a turn.

    At exactly half a turn, where a vector and its opposite both serve, the largest coordinate is
    positive and the gradient is the limit from that side. A scaled or sheared matrix stands for its
    nearest rotation. A mirror, or one that is singular or not finite, gives zeros.

    Args:
        matrix: `(..., 3, 3)`.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each rotation, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Vectors `(..., 3)` no longer than pi; with `return_mask`, `(vectors, mask)`.

    Example:
        >>> safe_matrix_to_axis_angle(torch.diag(torch.tensor([1.0, -1.0, -1.0])))
        tensor([3.1416, 0.0000, 0.0000])
    """
    return _MATRIX_TO_AXIS_ANGLE.enter(None, on_bad, return_mask, name, matrix)


@public_op
def safe_quaternion_to_matrix(
    quaternions: Values,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """Rotation matrices from quaternions of any length. A zero or non-finite one is the identity.

    Args:
        quaternions: `(..., 4)`, as `(w, x, y, z)`.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each rotation, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Matrices `(..., 3, 3)` that rotate column vectors; with `return_mask`, `(matrices, mask)`.

    Example:
        >>> safe_quaternion_to_matrix(torch.tensor([0.0, 0.0, 0.0, 2.0])).diagonal()
        tensor([-1., -1.,  1.])
    """
    return _QUATERNION_TO_MATRIX.enter(None, on_bad, return_mask, name, quaternions)


@public_op
def safe_matrix_to_quaternion(
    matrix: Values, *, on_bad: OnBad = "fill", return_mask: bool = False, name: str | None = None
) -> MaybeMasked:
    """Unit quaternions from rotation matrices, with a true gradient at every rotation.

    A scaled or sheared matrix stands for its nearest rotation. A mirror, or one that is singular or
    not finite, gives `(1, 0, 0, 0)`.

    Args:
        matrix: `(..., 3, 3)`.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each rotation, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        `(..., 4)`, as `(w, x, y, z)` with `w >= 0`; with `return_mask`, `(quaternions, mask)`.

    Example:
        >>> safe_matrix_to_quaternion(torch.eye(3))
        tensor([1., 0., 0., 0.])
    """
    return _MATRIX_TO_QUATERNION.enter(None, on_bad, return_mask, name, matrix)


@public_op
def safe_nearest_rotation(
    matrix: Values, *, on_bad: OnBad = "fill", return_mask: bool = False, name: str | None = None
) -> MaybeMasked:
    """The rotation nearest to each matrix, with the exact gradient, at the identity too.

    It is `U @ Vh` of the SVD with the sign fixed, as in Kabsch's and Procrustes' alignment, so a
    flat matrix or one of negative determinant has one too. Where several are equally near, as for a
    matrix of rank 1, it gives one of them, with a false mask and gradient 0. A matrix that is not
    finite gives the identity.

    Args:
        matrix: `(..., 3, 3)`.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each rotation, false where it is not the only one.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Matrices `(..., 3, 3)` of determinant +1; with `return_mask`, `(matrices, mask)`.

    Example:
        >>> safe_nearest_rotation(torch.diag(torch.tensor([3.0, -2.0, 1.0]))).diagonal()
        tensor([ 1., -1., -1.])
    """
    return _NEAREST_ROTATION.enter(None, on_bad, return_mask, name, matrix)


@public_op
def safe_rotation_angle(
    a: Values,
    b: Values | None = None,
    *,
    on_bad: OnBad = "fill",
    return_mask: bool = False,
    name: str | None = None,
) -> MaybeMasked:
    """The angle between two rotations, accurate near 0 and near pi.

    At exactly those two it has no gradient, so it passes 0, and is counted if one is required.
    A scaled or sheared matrix stands for its nearest rotation, and what has none gives 0.

    Args:
        a: matrices `(..., 3, 3)` or quaternions `(..., 4)`.
        b: in the same form, with a batch that broadcasts. None is the identity.
        on_bad: `"fill"` repairs and counts, `"warn"` also warns, and `"raise"` raises.
        return_mask: also return a bool for each rotation, false where it was replaced.
        name: a label for the counts in `events()` and for messages.

    Returns:
        Angles `(...)` from 0 to pi; with `return_mask`, `(angles, mask)`.

    Example:
        >>> safe_rotation_angle(safe_axis_angle_to_matrix(torch.tensor([0, 0, 1e-5])), torch.eye(3))
        tensor(1.0000e-05)
    """
    return _ROTATION_ANGLE.enter(None, on_bad, return_mask, name, a, b)
