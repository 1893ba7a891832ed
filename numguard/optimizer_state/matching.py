"""Which saved state belongs to which parameter. Pure functions of names and shapes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numguard._text import counted, indented, listing
from numguard.errors import OptimizerStateError
from numguard.optimizer_state.renaming import comparable_names
from numguard.optimizer_state.saved import SavedParameter
from numguard.optimizer_state.shapes import Shape, ShapeRule, shape_of

SavedNames = Sequence[str] | Sequence[Sequence[str]] | Mapping[str, Any]
_ASK_FOR_NAMES = "Pass saved_names, the list of parameter names in the old optimizer's order"


@dataclass(frozen=True)
class Slot:
    """A parameter that can take state. A tied weight has several names; the first is shown."""

    names: tuple[str, ...]
    shape: Shape
    group: int = 0

    @property
    def name(self) -> str:
        return self.names[0]


@dataclass
class Match:
    """The outcome of matching. The keys of both dicts are positions in the list of slots."""

    verified: bool
    # Each slot's saved parameter, whether or not its state can be used.
    sources: dict[int, SavedParameter] = field(default_factory=dict)
    # The slots that get no state, each with the reason.
    unmatched: dict[int, str] = field(default_factory=dict)
    # Saved parameters that have state and no slot.
    dropped: list[SavedParameter] = field(default_factory=list)


def match_parameters(
    saved: Sequence[SavedParameter],
    slots: Sequence[Slot],
    saved_names: SavedNames | None = None,
    rename: Mapping[str, str] | None = None,
) -> Match:
    """Match by the best evidence at hand, or raise `OptimizerStateError` rather than guess."""
    if all(parameter.name is not None for parameter in saved):
        return match_by_name(saved, slots, rename)
    if saved_names is None:
        if rename:
            raise ValueError("rename needs names, and this state has none: pass saved_names too")
        return match_by_shape(saved, slots)
    if isinstance(saved_names, Mapping):
        named = _name_by_key_order(saved, slots, _flattened(saved_names), rename)
        return replace(match_by_name(named, slots, rename), verified=False)
    return match_by_name(_name_from_list(saved, saved_names), slots, rename)


def match_by_name(
    saved: Sequence[SavedParameter], slots: Sequence[Slot], rename: Mapping[str, str] | None = None
) -> Match:
    """Match saved parameters that all have names."""
    slot_named = _slots_by_old_name([parameter.label for parameter in saved], slots, rename)
    claims: defaultdict[int, list[SavedParameter]] = defaultdict(list)
    match = Match(verified=True)
    for parameter in saved:
        if parameter.label in slot_named:
            claims[slot_named[parameter.label]].append(parameter)
        elif parameter.entry:
            match.dropped.append(parameter)
    rule = _rule(saved, slots)
    for position, slot in enumerate(slots):
        claimants = claims[position]
        if not claimants:
            match.unmatched[position] = "is not in the saved state"
        elif len(claimants) > 1:
            labels = listing([parameter.label for parameter in claimants])
            match.unmatched[position] = f"is one tied weight now, but was saved apart as {labels}"
            match.dropped += [parameter for parameter in claimants if parameter.entry]
        else:
            match.sources[position] = claimants[0]
            if misfit := rule.misfit(claimants[0].entry, slot.shape):
                match.unmatched[position] = f"its saved {misfit}"
    return match


def match_by_shape(saved: Sequence[SavedParameter], slots: Sequence[Slot]) -> Match:
    """Match without names: in place if that fits, else in the only order that the shapes allow."""
    if len(saved) != len(slots):
        raise OptimizerStateError(
            f"the saved state has {counted(len(saved), 'parameter')} and no names, but the "
            f"optimizer has {len(slots)}: {listing([x.name for x in slots])}.\n{_ASK_FOR_NAMES}."
        )
    rule = _rule(saved, slots)
    same_groups = [parameter.group for parameter in saved] == [slot.group for slot in slots]
    pairs = list(zip(saved, slots, strict=True))
    if same_groups and not any(rule.misfit(old.entry, slot.shape) for old, slot in pairs):
        return Match(verified=False, sources=dict(enumerate(saved)))

    candidates = _candidates(saved, slots, rule)
    forced = None
    if same_groups:
        within_groups = {
            index: {at for at in fitting if slots[at].group == saved[index].group}
            for index, fitting in candidates.items()
        }
        forced = _only_assignment(within_groups)
    forced = forced or _only_assignment(candidates)
    if not forced:
        lines = [
            f"{saved[index].label} {rule.demands(saved[index].entry)[0][1]} fits "
            + (listing([slots[position].name for position in sorted(fitting)]) or "no parameter")
            for index, fitting in sorted(candidates.items(), key=lambda item: len(item[1]) == 1)
            if rule.demands(saved[index].entry)
        ]
        if not same_groups:
            lines.insert(0, f"the groups had {_sizes(saved)} parameters, and have {_sizes(slots)}")
        raise OptimizerStateError(
            "the saved state has no names and does not fit the optimizer as it stands, and the "
            f"shapes do not point to one order:\n{indented(lines)}\n"
            f"{_ASK_FOR_NAMES}, or the model's state_dict from the same checkpoint."
        )
    sources = {position: saved[index] for index, position in forced.items()}
    # Parameters that never stepped bring no state, so their order among themselves is immaterial.
    free = [position for position in range(len(slots)) if position not in sources]
    sources.update(zip(free, [old for old in saved if not old.entry], strict=True))
    return Match(verified=False, sources=sources)


def _sizes(members: Sequence[SavedParameter] | Sequence[Slot]) -> list[int]:
    return list(Counter(member.group for member in members).values())


def _rule(saved: Sequence[SavedParameter], slots: Sequence[Slot]) -> ShapeRule:
    return ShapeRule((parameter.entry for parameter in saved), (slot.shape for slot in slots))


def _candidates(
    saved: Sequence[SavedParameter], slots: Sequence[Slot], rule: ShapeRule
) -> dict[int, set[int]]:
    """For each saved parameter that has state, the slots that it fits."""
    fitting: dict[object, set[int]] = {}
    candidates = {}
    for index, entry in enumerate(parameter.entry for parameter in saved):
        if entry:
            if (demands := rule.demands(entry)) not in fitting:
                misfits = (rule.misfit(entry, slot.shape) for slot in slots)
                fitting[demands] = {at for at, misfit in enumerate(misfits) if not misfit}
            candidates[index] = fitting[demands]
    return candidates


def _only_assignment(candidates: Mapping[int, set[int]]) -> dict[int, int] | None:
    """The one way to give each key a candidate of its own; None if there are none or several.

    If the way is unique, some key always has a single candidate left, so no search is needed.
    """
    assignment: dict[int, int] = {}
    taken: set[int] = set()
    while len(assignment) < len(candidates):
        settled = len(assignment)
        for key, options in candidates.items():
            if key not in assignment and len(left := options - taken) == 1:
                assignment[key] = left.pop()
                taken.add(assignment[key])
        if len(assignment) == settled:
            return None
    return assignment


def _slots_by_old_name(
    old_names: Sequence[str], slots: Sequence[Slot], rename: Mapping[str, str] | None
) -> dict[str, int]:
    """The slot that each old name stands for, in the order of `old_names`."""
    live_names = [name for slot in slots for name in slot.names]
    old, new = comparable_names(old_names, live_names, rename)
    position_of = {new[name]: at for at, slot in enumerate(slots) for name in slot.names}
    return {name: position_of[old[name]] for name in old_names if old[name] in position_of}


def _flattened(weights: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`{"head": {"bias": x}}` becomes `{"head.bias": x}`."""
    flat = {}
    for key, value in weights.items():
        if isinstance(value, Mapping):
            flat.update(_flattened(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _join_groups(saved: Sequence[SavedParameter], groups: Sequence[Sequence[str]]) -> list[str]:
    sizes = Counter(parameter.group for parameter in saved)
    for index, names in enumerate(groups):
        if len(names) != sizes[index]:
            raise OptimizerStateError(
                f"saved group {index} has {counted(sizes[index], 'parameter')}, but "
                f"saved_names[{index}] has {counted(len(names), 'name')}. Give one list for each "
                "of the old optimizer's groups."
            )
    return [name for names in groups for name in names]


def _name_from_list(saved: Sequence[SavedParameter], names: Sequence[Any]) -> list[SavedParameter]:
    listed = list(names)
    if all(isinstance(each, list | tuple) for each in listed):
        listed = _join_groups(saved, listed)
    if isinstance(names, str | set) or not all(isinstance(name, str) for name in listed):
        raise TypeError("saved_names must be a list of parameter names, or a model's state_dict")
    if len(listed) != len(saved) or len(set(listed)) != len(saved):
        raise OptimizerStateError(
            f"the saved optimizer has {counted(len(saved), 'parameter')}, but saved_names has "
            f"{counted(len(listed), 'name')}, {len(set(listed))} of them distinct: "
            f"{listing(listed)}.\n"
            "List exactly the old optimizer's parameters, in its order, without buffers."
        )
    return [replace(parameter, name=name) for parameter, name in zip(saved, listed, strict=True)]


def _name_by_key_order(
    saved: Sequence[SavedParameter],
    slots: Sequence[Slot],
    weights: Mapping[str, Any],
    rename: Mapping[str, str] | None,
) -> list[SavedParameter]:
    """Infer names, supposing that each old group held today's members in the old model's order."""
    # Buffers have no slot, and only the first key of a tied weight is kept.
    first_key: dict[int, str] = {}
    for key, position in _slots_by_old_name(list(weights), slots, rename).items():
        first_key.setdefault(position, key)
    rule = _rule(saved, slots)
    named, problems = [], []
    for group in sorted({parameter.group for parameter in saved}):
        members = [parameter for parameter in saved if parameter.group == group]
        keys = [key for position, key in first_key.items() if slots[position].group == group]
        if len(keys) != len(members):
            problems.append(
                f"saved group {group} has {counted(len(members), 'parameter')}, but the state_dict "
                f"holds {len(keys)} of that group's members: {listing(keys) or 'none'}"
            )
            continue
        for parameter, key in zip(members, keys, strict=True):
            named.append(replace(parameter, name=key))
            shape = shape_of(weights[key])
            if shape is not None and (misfit := rule.misfit(parameter.entry, shape)):
                problems.append(f"{parameter.label} would be {key}, yet its {misfit}")
    if problems:
        raise OptimizerStateError(
            "the key order of the model's state_dict does not explain the saved optimizer:\n"
            f"{indented(problems)}\n{_ASK_FOR_NAMES}; if modules were renamed, pass rename."
        )
    return named
