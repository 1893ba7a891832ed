"""Turns a pickle into a description of what unpickling would do, and does none of it.

Even a restricted `pickle.Unpickler` hashes keys, sets attributes and allocates as the file says,
and deep nesting can crash it. This machine only ever appends to lists.
"""

from __future__ import annotations

import pickletools
from dataclasses import dataclass, field
from typing import Any

from numguard.checkpoints.errors import MALFORMED, MAX_DEPTH, NestedTooDeeplyError, UnreadableError
from numguard.checkpoints.spans import Span

_HIGHEST_PROTOCOL = 5
_WINDOW_BYTES = 1 << 16
_LONGEST_LINE = 1 << 26
# Each level of nesting keeps a mark or a few objects waiting on the stack.
_MOST_WAITING = 10 * MAX_DEPTH


@dataclass(frozen=True)
class Symbol:
    """The dotted name of a class, function or constant."""

    name: str


@dataclass(eq=False, repr=False)
class Instance:
    """An object made by `function(*args)`, then given list items, dict entries and state."""

    function: Any
    args: Any = ()
    items: list[Any] = field(default_factory=list)
    entries: list[tuple[Any, Any]] = field(default_factory=list)
    state: Any = None


@dataclass(eq=False, repr=False)
class Reference:
    """A persistent id: torch's pointer to data outside the pickle."""

    target: Any


@dataclass
class Pickle:
    root: Any
    references: list[Reference]
    rest: Span  # what follows it


DICT = Symbol("builtins.dict")

_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg is not None
    and not opcode.stack_before
    and opcode.stack_after not in ([], [pickletools.anyobject])
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class _Cursor:
    """The file interface that `pickletools` reads from. No length in the file is trusted."""

    def __init__(self, span: Span) -> None:
        self.span = span
        self.position = 0
        self._window = b""
        self._window_start = 0

    def read(self, size: int) -> bytes:
        start = self.position - self._window_start
        if start + size > len(self._window):
            # Keep the unread tail: stepping back in a compressed source starts it over.
            tail = self._window[start:]
            ahead = self.span.after(self.position + len(tail))
            missing = ahead.part(0, size - len(tail)).size
            self._window = tail + ahead.head(max(missing, _WINDOW_BYTES))
            self._window_start, start = self.position, 0
        self.position += size
        return self._window[start : start + size]

    def readline(self) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n") and len(line) < _LONGEST_LINE:
            start = self.position - self._window_start
            end = self._window.find(b"\n", start) + 1 or len(self._window)
            line += self.read(max(end - start, 1))
        return bytes(line)


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Reference] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
            return
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "MARK":
                self._outer_stacks.append(self.stack)
                self.stack = []
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self.stack[-1]
                (target if isinstance(target, list) else self._top_call().items).extend(items)
            case "SETITEM" | "SETITEMS":
                flat = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                self._top_call().entries.extend(_pairs(flat))
            case "BUILD":
                state = self.stack.pop()
                self._top_call().state = state
            case "PROTO" if argument > _HIGHEST_PROTOCOL:
                raise ValueError("an unknown protocol")
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                value = self._make(opcode, argument)  # may switch stacks, so it comes first
                self.stack.append(value)
        # Give up early on a long run of openings; the exact depth is measured when rebuilding.
        if (len(self._outer_stacks) or len(self.stack)) > _MOST_WAITING:
            raise NestedTooDeeplyError

    def _make(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case _ if opcode in _TUPLE_SIZES:
                return self._pop(_TUPLE_SIZES[opcode])
            case "TUPLE" | "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "REDUCE" | "NEWOBJ":
                return Instance(*self._pop(2))
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return Instance(DICT)
            case "DICT":
                return Instance(DICT, entries=_pairs(self._pop_to_mark()))
            case "BINPERSID" | "PERSID":
                self.references.append(Reference(argument or self.stack.pop()))
                return self.references[-1]
            case "GLOBAL":
                return _symbol(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _symbol(*self._pop(2))
            case "NEWOBJ_EX":
                function, args, keywords = self._pop(3)
                return Instance(function, [*args, keywords])
            case "INST":
                return Instance(_symbol(*argument.split(" ", 1)), self._pop_to_mark())
            case "OBJ":
                function, *args = self._pop_to_mark()
                return Instance(function, args)
            case "DUP":
                return self.stack[-1]
        raise UnreadableError(f"its pickle needs data from outside the file ({opcode})")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self.stack = self.stack, self._outer_stacks.pop()
        return items

    def _top_call(self) -> Instance:
        if not isinstance(self.stack[-1], Instance):
            raise TypeError("only an object can be filled")
        return self.stack[-1]


def _pairs(flat: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _symbol(module: str, name: str) -> Symbol:
    # Protocol 2, which torch writes, still uses Python 2's module names.
    renamed = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    return Symbol(".".join((renamed.replace("numpy.core.", "numpy._core."), name)))


def parse_pickle(span: Span) -> Pickle:
    """Describe the pickle at the start of `span`. Tuples and sets come out as lists."""
    cursor, machine = _Cursor(span), _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(cursor):  # type: ignore[arg-type]
            machine.step(opcode.name, argument)
        root = machine.stack.pop()
    except MALFORMED as error:
        where = span.start + cursor.position
        raise UnreadableError(f"damaged: its pickle makes no sense near byte {where:,}") from error
    return Pickle(root, machine.references, span.after(cursor.position))
