"""Dotted names: comparing them across wrappers, renaming them and listing them in messages."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

# What DistributedDataParallel, torch.compile, activation checkpointing and FSDP add to a name.
_WRAPPER_PARTS = frozenset(
    {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
)
MOST_LISTED = 8


def without_wrappers(name: str) -> str:
    """`module.encoder._orig_mod.weight` becomes `encoder.weight`."""
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPER_PARTS), leaf])


def comparable_names(
    old: Iterable[str], new: Iterable[str], rename: Mapping[str, str] | None = None
) -> tuple[dict[str, str], dict[str, str]]:
    """For each side, a map from its names to a spelling in which the two sides can be compared.

    Raises `ValueError` if `rename` sends two old names to the same new one.
    """
    old_spelling = {name: without_wrappers(name) for name in old}
    new_spelling = {name: without_wrappers(name) for name in new}
    prefixes = {_parts(source): _parts(target) for source, target in (rename or {}).items()}
    if _collision(old_spelling) or _collision(new_spelling):
        # A real submodule is called `module`, so only wrappers around the whole model can go.
        old_spelling = _without_outer_wrappers(list(old_spelling))
        new_spelling = _without_outer_wrappers(list(new_spelling))
    else:
        prefixes = {_unwrapped(source): _unwrapped(target) for source, target in prefixes.items()}
    old_spelling = {name: _renamed(spelled, prefixes) for name, spelled in old_spelling.items()}
    if collision := _collision(old_spelling):
        raise ValueError(f"rename gives {collision[0]} and {collision[1]} the same name")
    return old_spelling, new_spelling


def _parts(prefix: str) -> tuple[str, ...]:
    return tuple(part for part in prefix.split(".") if part)


def _unwrapped(parts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(part for part in parts if part not in _WRAPPER_PARTS)


def _renamed(name: str, prefixes: Mapping[tuple[str, ...], tuple[str, ...]]) -> str:
    parts = tuple(name.split("."))
    for length in range(len(parts), -1, -1):
        if parts[:length] in prefixes:
            return ".".join(prefixes[parts[:length]] + parts[length:])
    return name


def _collision(spelling: Mapping[str, str]) -> tuple[str, str] | None:
    first_with: dict[str, str] = {}
    for name, spelled in spelling.items():
        if first_with.setdefault(spelled, name) != name:
            return first_with[spelled], name
    return None


def _without_outer_wrappers(names: Sequence[str]) -> dict[str, str]:
    rest = list(names)
    while rest and all("." in name for name in rest):
        heads = {name.partition(".")[0] for name in rest}
        if len(heads) > 1 or not heads <= _WRAPPER_PARTS:
            break
        rest = [name.partition(".")[2] for name in rest]
    return dict(zip(names, rest, strict=True))


class NamePatterns:
    """An `ignore` argument: exact names, prefixes that end at a `.` or `[`, and `*` wildcards."""

    def __init__(self, patterns: str | Iterable[str], argument: str = "ignore") -> None:
        listed = [patterns] if isinstance(patterns, str) else list(patterns)
        for pattern in listed:
            if not isinstance(pattern, str):
                raise TypeError(f"{argument} must list names, but holds {pattern!r}")
        # In a name a bracket is an index, not the start of a character class.
        literal = [without_wrappers(pattern).replace("[", "[[]") for pattern in listed]
        self._globs = [glob + tail for glob in literal for tail in ("", ".*", "[[]*")]

    def __contains__(self, name: str) -> bool:
        return any(fnmatchcase(without_wrappers(name), glob) for glob in self._globs)


def listing(names: Sequence[str]) -> str:
    """`a, b, c and 40 more`."""
    hidden = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f" and {hidden} more" if hidden > 0 else "")


def indented(lines: Sequence[str]) -> str:
    """The first few of `lines`, indented for the body of a message."""
    hidden = len(lines) - MOST_LISTED
    shown = [*lines[:MOST_LISTED], *([f"and {hidden} more"] if hidden > 0 else [])]
    return "\n".join(f"  {line}" for line in shown)
