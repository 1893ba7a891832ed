"""Stand-ins for the functions with which torch rebuilds a pickled tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from numguard._torch.versions import dtype_named
from numguard.checkpoints.errors import UnreadableError
from numguard.checkpoints.readers.opcodes import Symbol
from numguard.checkpoints.readers.rebuild import Builder, from_arguments, with_attributes
from numguard.checkpoints.spans import Span
from numguard.checkpoints.stored import Element, StoredTensor, checked_sizes
from numguard.checkpoints.tree import INLINE, Node, fields_of

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "_UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "QInt32Storage": torch.qint32,
    "QInt8Storage": torch.qint8,
    "QUInt8Storage": torch.quint8,
    "QUInt4x2Storage": torch.quint4x2,
    "QUInt2x4Storage": torch.quint2x4,
}


def storage_element(storage_class: Symbol, byte_order: str = "<") -> Element:
    name = storage_class.name.rpartition(".")[2]
    if name not in _STORAGE_DTYPES or not storage_class.name.startswith("torch."):
        raise UnreadableError(f"it holds an unknown kind of storage, {storage_class.name}")
    return Element.of_torch(_STORAGE_DTYPES[name], byte_order)


def storage(span: Span, element: Element, length: int, offset: int = 0) -> StoredTensor:
    """A storage is a flat tensor, so one that was saved bare is checked like any other."""
    return _view(span, element, offset, [length], [1])


def _view(
    span: Span, element: Element, offset: int, shape: list[int], strides: list[int]
) -> StoredTensor:
    start, *steps = (n * element.carrier.itemsize for n in checked_sizes([offset, *strides]))
    return StoredTensor.at(span, element, shape, steps, start)


def tensor(
    data: StoredTensor,
    offset: int,
    shape: list[int],
    strides: list[int],
    _requires_grad: Any = None,
    _hooks: Any = None,
    metadata: Any = None,
) -> StoredTensor:
    if not (isinstance(shape, list) and isinstance(strides, list)):
        raise TypeError("expected sizes")
    lazy = fields_of(metadata)
    view = _view(data.span, data.element, offset, shape, strides)
    return replace(view, negated=bool(lazy.get("neg")), conjugated=bool(lazy.get("conj")))


def _tensor_with_dtype(data: StoredTensor, *args: Any) -> StoredTensor | Node:
    offset, shape, strides, requires_grad, hooks, dtype_name, *metadata = args
    dtype = dtype_named(dtype_name.name.removeprefix("torch."))
    if dtype is None:
        return Node(shape=checked_sizes(shape), unchecked=f"this torch has no {dtype_name.name}")
    typed = replace(data, element=Element.of_torch(dtype, data.element.byte_order))
    return tensor(typed, offset, shape, strides, requires_grad, hooks, *metadata)


def _sparse(layout: str, parts: list[Any]) -> Node:
    values, shape = parts[1:3] if layout == "torch.sparse_coo" else parts[2:4]
    return Node([("values", values)], checked_sizes(shape))


def _quantized(_data: Any, _offset: int, shape: list[int], _strides: Any, *args: Any) -> Node:
    _scheme, scale, zero_point, *_ = args[0]
    return Node([("scale", scale), ("zero_point", zero_point)], checked_sizes(shape))


def _meta(_dtype: Any, shape: list[int], *_: Any) -> Node:
    return Node(shape=checked_sizes(shape), unchecked="a meta tensor has no values")


def _wrapper(subclass: Symbol, _dtype: Any, shape: list[int], *_: Any) -> Node:
    """A wrapper such as `DTensor` keeps its values in attributes, which `_subclass` adds."""
    return Node(shape=checked_sizes(shape), kind=subclass.name)


def _subclass(function: Symbol, _subclass: Any, args: list[Any], attributes: Any) -> Any:
    if function.name in BUILDERS:
        return BUILDERS[function.name](args, attributes)
    return with_attributes(Node([(INLINE, args)], kind=function.name), attributes)


def _variable(args: list[Any], state: Any) -> Any:
    """Before torch 0.4 a parameter was pickled as its class, with the data in either place."""
    if isinstance(state, list) and len(state) == 5:
        data, grad = state[:2]
        return with_attributes(data, None if grad is None else Node([("grad", grad)]))
    return with_attributes(args[0], state)


def _first(value: Any, *_: Any) -> Any:
    return value


_FROM_ARGUMENTS: dict[str, Any] = {
    "torch.Size": _first,
    "torch.serialization._get_layout": _first,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.tensor._rebuild_from_type": _subclass,
    "torch._utils._rebuild_tensor": tensor,
    "torch._utils._rebuild_tensor_v2": tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_with_dtype,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": lambda *args: with_attributes(args[0], args[3]),
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_nested_tensor": lambda values, *_: Node([("values", values)]),
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_xla_tensor": _first,
    "torch.jit._pickle.restore_type_tag": _first,
    "torch.jit._pickle.build_tensorlist": _first,
    "torch.jit._pickle.build_doublelist": _first,
    "torch.jit._pickle.build_intlist": _first,
    "torch.jit._pickle.build_boollist": _first,
}

BUILDERS: dict[str, Builder] = {
    **{name: from_arguments(function) for name, function in _FROM_ARGUMENTS.items()},
    "torch.nn.parameter.Parameter": _variable,
    "torch.autograd.variable.Variable": _variable,
}
