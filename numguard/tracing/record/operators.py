"""What an op reads and writes, from its schema. Nothing here excuses an op from blame."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from numguard._core import gateway
from numguard._core.math_op import MathOp
from numguard._torch import for_tracing as internals
from numguard.tracing.asserts import Rule, rule_for

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# An operator's traits. The extension acts on the first two, and leaves an op to Python if it has
# one that the trace attends to.
WRITES_NOTHING, UPDATES_FIRST_ARGUMENT, NEEDS_CARE, ALLOCATES, ANY = 1, 2, 4, 8, 16

# Ops that write no numbers, though their schemas do not show it.
_WRITING_NOTHING = {
    "_efficientzerotensor",
    "_unsafe_view",
    "_wrap_tensor_autograd",
    "record_stream",
    "resize_storage_bytes_",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "wait_tensor",
}
_UNINITIALISED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
_ALLOCATING = re.compile(r"(new_)?(empty|zeros|ones|full)(_like|_strided|_permuted)?|clone")
# Ops that turn a value into a place, and the kinds of value that make that place meaningless.
_RANKING = {
    "argmax": ("NaN", "+inf"),
    "argmin": ("NaN", "-inf"),
    "max.dim": ("NaN", "+inf"),
    "min.dim": ("NaN", "-inf"),
    "topk": ("NaN",),
}
_TESTING = {"isnan", "isinf", "isfinite"}
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_CASTS = {"_to_copy", "to", "type_as", "copy_"}
# In-place ops with singular points, whose report is worth a copy of the operand they destroy.
_SINGULAR = re.compile(
    r"(div|\w+_divide|fmod|remainder|reciprocal|r?sqrt|x?log\w*|\w*gamma\w*|erfinv|\w*pow\w*"
    r"|exp\w*|a(cos|sin|tan)h?)_"
)
_REPLAYABLE_NAMESPACES = {"aten", "prims", "numguard"}
_GUARD_NAMES = {
    "index_add": "safe_index_add_",
    "scatter": "safe_scatter_",
    "to_index": "to_index",
    "total_norm": "clip_grad_norm_",
}
_FAMILIAR_NAMES = {
    "to_copy": "to",
    "lift_fresh": "tensor",
    "scalar_tensor": "tensor",
    "grid_sampler": "grid_sample",
    "grid_sampler_2d": "grid_sample",
    "grid_sampler_3d": "grid_sample",
    "linalg_vector_norm": "norm",
}


def familiar_name(name: str, namespace: str = "aten") -> str:
    """The name by which users know a kernel: `div` for `_foreach_div_`."""
    if namespace == "numguard":
        return _GUARD_NAMES.get(name, f"safe_{name}")
    name = re.sub(r"^(foreach|native|cudnn)_|_forward$", "", name.strip("_"))
    if name.startswith("scaled_dot_product"):
        return "scaled_dot_product_attention"
    return _FAMILIAR_NAMES.get(name, name)


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, (list, tuple)):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (list, tuple)):
            found += tensors_in(item)
    return found


def map_call(
    change: Callable[[Any], Any], args: Args, kwargs: Kwargs
) -> tuple[list[Any], dict[str, Any]]:
    """The call with each argument, or each item of a list, passed through `change`."""
    return _mapped(change, args), {name: _mapped(change, each) for name, each in kwargs.items()}


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_mapped(change, item) for item in value]
    return change(value)


def with_results(targets: list[Tensor], result: Any) -> list[Tensor]:
    if result is None or (targets and result is targets[0]):
        return targets
    changed = {id(target) for target in targets}
    return targets + [each for each in tensors_in(result) if id(each) not in changed]


@dataclasses.dataclass(slots=True)
class Operator:
    op: Any
    name: str
    call: Any  # the quickest way to run it
    traits: int = ANY | NEEDS_CARE
    aten_name: str = ""
    arguments: tuple[str, ...] = ()
    written: tuple[int, ...] = ()  # the arguments that it changes
    statistics: tuple[int, ...] = ()  # those that it changes in training without declaring it
    writes_nothing: bool = False
    reshapes_in_place: bool = False
    only_overwrites: bool = False  # as `copy_` and `out=` do
    is_composite: bool = False
    is_elementwise: bool = False
    is_foreach: bool = False
    is_random: bool = False
    is_replayable: bool = False
    is_singular_in_place: bool = False
    is_cast: bool = False
    is_sampler: bool = False
    is_collective: bool = False
    is_guard: bool = False  # one of numguard's own, which may raise `NonFiniteError`
    is_repairing: bool = False  # a guard that makes bad inputs into finite results
    is_uninitialised: bool = False
    is_import: bool = False  # brings in numbers from Python or NumPy
    is_test: bool = False  # asks whether values are finite, if all its operands are one tensor
    spoiled_by: tuple[str, ...] = ()  # for one that ranks values
    rule: Rule | None = None  # for one that can assert on a GPU

    @property
    def writes_in_place(self) -> bool:
        return bool(self.written or self.statistics)

    def argument(self, place: int, args: Args, kwargs: Kwargs) -> Any:
        return args[place] if place < len(args) else kwargs.get(self.arguments[place])

    def targets(self, args: Args, kwargs: Kwargs) -> list[Tensor]:
        """The tensors that this call changes in place."""
        places = self.written
        if places == (0,) and not self.statistics and args and isinstance(args[0], Tensor):
            return [args[0]]  # an optimizer makes several such calls for each parameter
        if self.statistics and self._is_training(args, kwargs):
            places += self.statistics
        return tensors_in([self.argument(place, args, kwargs) for place in places])

    def reads(self, target: Tensor, args: Args) -> bool:
        """Whether a target's old contents matter. `x[i] /= y` ends by copying x[i] onto itself."""
        if not self.only_overwrites:
            return True
        inputs = tensors_in([each for place, each in enumerate(args) if place not in self.written])
        return any(internals.share_storage(target, each) for each in inputs)

    def outputs(self, args: Args, kwargs: Kwargs, result: Any) -> list[Tensor]:
        """Every tensor that the call wrote, in an order that a replay repeats."""
        return with_results(self.targets(args, kwargs), result)

    def separate_calls(self, args: Args, result: Any) -> Iterator[tuple[Args, Any]]:
        """The call itself or, for an op over lists of tensors, one call for each item."""
        if not self.is_foreach:
            yield args, result
            return
        count = max(len(each) for each in args if isinstance(each, (list, tuple)))

        def pick(value: Any, item: int) -> Any:
            is_per_item = isinstance(value, (list, tuple)) and len(value) == count
            return [value[item]] if is_per_item else value

        for item in range(count):
            yield [pick(each, item) for each in args], pick(result, item)

    def _is_training(self, args: Args, kwargs: Kwargs) -> bool:
        flags = (
            i for i, name in enumerate(self.arguments) if name in ("training", "use_input_stats")
        )
        return all(self.argument(place, args, kwargs) for place in flags)


# By id, since hashing an op runs Python code. An entry keeps its op alive.
known_operators: dict[int, Operator] = {}


def learn_operator(op: Any) -> Operator:
    schema = internals.schema_of(op)
    operator = Operator(op, op.__name__, op) if schema is None else _from_schema(op, schema)
    return known_operators.setdefault(id(op), operator)


def _from_schema(op: Any, schema: Any) -> Operator:
    namespace, name = schema.name.split("::")
    arguments = list(enumerate(schema.arguments))
    operator = Operator(op, familiar_name(name, namespace), internals.bare_call(op))
    operator.arguments = tuple(each.name for each in schema.arguments)
    if namespace == "aten":
        operator.aten_name = name
        operator.spoiled_by = _RANKING.get(name) or _RANKING.get(op.__name__, ())
        # `isfinite` reaches a mode as `x == x`, and more.
        operator.is_test = name in _TESTING or op.__name__ in ("eq.Tensor", "ne.Tensor")
        operator.rule = rule_for(op)
    operator.is_collective = "c10d" in namespace
    operator.is_guard = namespace == "numguard"
    # `settle` stands for a math op in a transform.
    operator.is_repairing = operator.is_guard and (
        name == "settle"
        or any(isinstance(each, MathOp) and each.stem == name for each in gateway.ops)
    )
    operator.is_import = name == "lift_fresh"
    operator.is_uninitialised = bool(_UNINITIALISED.fullmatch(name))
    operator.is_singular_in_place = bool(_SINGULAR.fullmatch(name))
    operator.is_cast = name in _CASTS
    operator.is_sampler = namespace == "aten" and operator.name == "grid_sample"
    operator.is_random = torch.Tag.nondeterministic_seeded in op.tags
    operator.is_replayable = namespace in _REPLAYABLE_NAMESPACES
    operator.is_foreach = bool(re.search("foreach|^_fused_(ada|sgd)", name))
    operator.is_elementwise = (
        torch.Tag.pointwise in op.tags
        or operator.is_cast
        or operator.name == "floor_divide"  # which lacks the tag
        or (operator.is_foreach and operator.name not in ("norm", "max", "powsum", "mm"))
    )
    operator.written = tuple(
        i for i, each in arguments if each.alias_info and each.alias_info.is_write
    )
    operator.only_overwrites = name in _OVERWRITING or (
        bool(operator.written) and all(schema.arguments[i].kwarg_only for i in operator.written)
    )
    if "backward" not in name:
        operator.statistics = tuple(
            i
            for i, each in arguments
            if each.name in ("running_mean", "running_var") and i not in operator.written
            if "no_training" not in name and "no_update" not in name
        )
    if namespace == "c10d":  # its schemas declare no writes; the first argument receives
        operator.written = () if name in ("send", "barrier") else (0,)

    # Composites such as `reshape` and `to` arrive whole in inference mode, and may copy.
    aliases = bool(schema.returns) and all(each.alias_info for each in schema.returns)
    may_copy = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    operator.reshapes_in_place = torch.Tag.inplace_view in op.tags
    operator.writes_nothing = not operator.is_import and (
        (aliases and not operator.written and not may_copy)
        or operator.reshapes_in_place
        or name in _WRITING_NOTHING
    )
    operator.is_composite = internals.is_composite(op) and not (aliases or operator.rule)
    if not (operator.writes_nothing or operator.is_elementwise):
        operator.call = internals.with_lazy_views(operator.call)
    operator.traits = _traits(operator, name)
    return operator


def _traits(operator: Operator, name: str) -> int:
    if operator.writes_nothing:
        return ANY | WRITES_NOTHING | NEEDS_CARE * operator.reshapes_in_place
    updates = (
        operator.written == (0,)
        and not (operator.only_overwrites or operator.is_foreach or operator.is_singular_in_place)
        and len(internals.schema_of(operator.op).returns) == 1
    )
    needs_care = (
        (operator.writes_in_place and not updates)
        or operator.statistics
        or operator.is_cast
        or operator.is_sampler
        or operator.is_collective
        or operator.is_guard
        or operator.is_test
        or operator.is_composite
        or operator.spoiled_by
        or operator.rule
        or operator.name == "reciprocal"  # whose numerator is on the stack
        or operator.name.startswith("linalg_")  # whose failure a later op raises
    )
    allocates = operator.is_import or _ALLOCATING.fullmatch(name)
    return (
        ANY
        | UPDATES_FIRST_ARGUMENT * updates
        | NEEDS_CARE * bool(needs_care)
        | ALLOCATES * bool(allocates)
    )
