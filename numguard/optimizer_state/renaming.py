"""Dotted names: comparing them across wrappers, and renaming them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from numguard._trees import WRAPPER_PARTS, without_wrappers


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
    return tuple(part for part in parts if part not in WRAPPER_PARTS)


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
        if len(heads) > 1 or not heads <= WRAPPER_PARTS:
            break
        rest = [name.partition(".")[2] for name in rest]
    return dict(zip(names, rest, strict=True))
