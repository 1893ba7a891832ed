"""A module that stands for a dict of modules and parameters, whose entries may be replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from numguard._torch import for_training as internals

Members = nn.Module | Mapping[str, Any]
Model = Members | Callable[[], Members]


class Gathered(nn.Module):
    """Holds what `source` held, or returned, at the last `refresh`."""

    def __init__(self, source: Model) -> None:
        super().__init__()
        self._source = source
        self.refresh()

    def refresh(self) -> None:
        source = self._source() if callable(self._source) else self._source
        children: dict[str, nn.Module] = {}
        parameters: dict[str, Tensor] = {}
        pending = [("", source)]
        for name, member in pending:
            if isinstance(member, nn.Module):
                children[name] = member
            elif isinstance(member, Tensor) and name:
                parameters[name] = member
            elif isinstance(member, Mapping):
                pending += [(f"{name}.{key}".removeprefix("."), member[key]) for key in member]
            else:
                found = f"but {name} is a" if name else "not"
                raise TypeError(
                    "model must be an nn.Module, a dict of modules and parameters, or a function "
                    f"that returns one, {found} {type(member).__name__}"
                )
        internals.set_members(self, children, parameters)


def as_module(model: Model) -> nn.Module:
    return model if isinstance(model, nn.Module) else Gathered(model)


def as_given(model: nn.Module) -> Model:
    return model._source if isinstance(model, Gathered) else model
