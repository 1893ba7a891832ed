"""NumPy's `.npy` and `.npz` files."""

from __future__ import annotations

import ast
import math
import re
from typing import Any

import numpy as np

from numguard.checkpoints.errors import MALFORMED, UnreadableError
from numguard.checkpoints.readers.numpy_objects import dense_array
from numguard.checkpoints.readers.opcodes import parse_pickle
from numguard.checkpoints.readers.torch_files import rebuild_pickle
from numguard.checkpoints.spans import Span
from numguard.checkpoints.stored import checked_sizes
from numguard.checkpoints.tree import Node

NPY_MAGIC = b"\x93NUMPY"

# NumPy's own limit: a much longer literal can overflow the stack of Python's parser.
_LONGEST_HEADER = 10_000


def read_npy(span: Span) -> Any:
    """The array; or a list, where `np.save` was called several times on one open file."""
    arrays = []
    while span.head(len(NPY_MAGIC)) == NPY_MAGIC:
        array, span = _read_array(span)
        arrays.append(array)
    if span.size:
        arrays.append(Node.of_trailing(span.size))
    return arrays[0] if len(arrays) == 1 else arrays


def read_npz(members: dict[str, Span]) -> Node:
    archive = Node()
    for name, span in members.items():
        if name.endswith(".npy"):
            archive.children.append((name.removesuffix(".npy"), _read_array(span)[0]))
        else:
            archive.children.append((name, Node(unchecked="this member is not an array")))
    return archive


def _read_array(span: Span) -> tuple[Any, Span]:
    """The array at the start of `span`, and what follows it."""
    magic, version = span.part(0, 6).read(), span.integer(6, 2)
    if magic != NPY_MAGIC or version not in (1, 2, 3):
        raise UnreadableError("damaged: an array is in no known version of NumPy's format")
    length_bytes = 2 if version == 1 else 4
    header = span.part(8 + length_bytes, span.integer(8, length_bytes))
    dtype, shape, fortran = _parse_header(header, "utf-8" if version == 3 else "latin-1")
    data = span.after(8 + length_bytes + header.size)
    if dtype.hasobject:
        pickle = parse_pickle(data)
        return rebuild_pickle(pickle), pickle.rest
    size = math.prod(shape) * dtype.itemsize
    return dense_array(data.part(0, size), dtype, shape, fortran), data.after(size)


def _parse_header(header: Span, encoding: str) -> tuple[np.dtype, tuple[int, ...], bool]:
    if header.size > _LONGEST_HEADER:
        raise UnreadableError(f"an array's header is absurdly long, {header.size:,} bytes")
    try:
        # Python 2 wrote long integers as `3L`.
        fields = ast.literal_eval(re.sub(r"(?<=\d)L(?=[,)])", "", header.read().decode(encoding)))
        dtype = np.lib.format.descr_to_dtype(fields["descr"])
        return dtype, checked_sizes(fields["shape"]), bool(fields["fortran_order"])
    except (SyntaxError, MemoryError, *MALFORMED) as error:
        raise UnreadableError("damaged: an array's header makes no sense") from error
