"""A skipped step that `watch` has looked into, and the file that it can be kept in."""

from __future__ import annotations

import dataclasses
import os
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from numguard._core.arrays import dense_values
from numguard._core.files import written_whole
from numguard._text import listing
from numguard._torch.for_ops import is_dtensor
from numguard.ops.finite.report import FiniteReport
from numguard.optimizer_state.gathered import Model, as_module
from numguard.optimizer_state.renaming import comparable_names
from numguard.optimizer_state.saved import FORMAT_KEY, FORMAT_VERSION, require_known_format
from numguard.training.guard.good_copies import overwrite
from numguard.training.guard.skip_log import logger
from numguard.training.replay.generators import Generators, States
from numguard.training.replay.storing import home_of, loaded, sent_home, stored

if TYPE_CHECKING:  # a guard that replays nothing never loads the tracer
    from numguard.tracing.origin import Origin

_KIND = "incident"
_FIELDS = "step", "cause", "report", "origin", "reproduced", "note", "batches", "generators"


@dataclasses.dataclass
class Incident:
    """A bad step, and what its replay showed. `str(incident)` is what was logged.

    Attributes:
        step: the number of the step, from 1.
        cause: why it was skipped, as `StepResult.cause`; "loss" if it was taken with a bad loss.
        report: this rank's `FiniteReport` of it.
        origin: the `Origin` of the bad value, if the replay met one.
        reproduced: whether the replay went bad too; None if there was none.
        note: what that means, or why there was no replay.
        path: the file that holds it, with `dump`.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = StepGuard(model, optimizer)
        >>> for batch in guard.watch([torch.ones(2), torch.zeros(2)]):
        ...     optimizer.zero_grad()
        ...     (loss := model(batch.log())).backward()
        ...     _ = guard.step(loss)
        >>> guard.incidents[0].step, guard.incidents[0].origin.op
        (2, 'log')
    """

    step: int
    cause: str | None
    report: FiniteReport
    origin: Origin | None = None
    reproduced: bool | None = None
    note: str = ""
    path: Path | None = None

    def __str__(self) -> str:
        lines = [f"step {self.step} {self.note}", self.origin and str(self.origin)]
        saved = self.path and f"Saved to {self.path}, for numguard.load_incident."
        return "\n".join(line for line in (*lines, saved) if line)


class StoredOrigin(dict[str, Any]):
    """`Origin.to_dict()`, whose `str` is the report."""

    def __str__(self) -> str:
        return str(self["report"])


@dataclasses.dataclass
class StoredIncident:
    """What `load_incident` returns. `report` is text, and `origin` a dict that prints as text.

    Attributes:
        batches: the items of the step, one for each micro-batch, on the CPU.
    """

    step: int
    cause: str | None
    report: str
    origin: StoredOrigin | None
    reproduced: bool | None
    note: str
    batches: list[Any] = dataclasses.field(repr=False)
    path: Path
    _generators: list[States] = dataclasses.field(repr=False)
    _tensors: dict[str, Tensor] = dataclasses.field(repr=False)

    def restore(self, model: Model, **generators: Any) -> None:
        """Put back the weights, buffers and random generators as they were when the step began.

        Args:
            model: the same architecture, wrapped or not. If it does not fit, nothing is changed.
            generators: the loop's own, under the names of the variables that held them.
        """
        live = _tensors_of(as_module(model))
        saved_names, live_names = comparable_names(self._tensors, live)
        saved = {saved_names[name]: tensor for name, tensor in self._tensors.items()}
        shapes = {name: tensor.shape for name, tensor in saved.items()}
        wanted = {live_names[name]: tensor.shape for name, tensor in live.items()}
        if misfits := [name for name in shapes | wanted if shapes.get(name) != wanted.get(name)]:
            raise ValueError(
                f"the model does not fit the incident in {self.path}: {listing(misfits)} "
                "missing on one side, or of another shape"
            )
        if unknown := [name for name in generators if f"own {name}" not in self._generators[0]]:
            known = [name[4:] for name in self._generators[0] if name.startswith("own ")]
            raise ValueError(
                f"the incident has no generator called {listing(unknown)}; it has "
                f"{listing(known) or 'only the global ones'}"
            )
        for name, tensor in live.items():
            overwrite(tensor, saved[live_names[name]])
        Generators(generators).restore(self._generators[0])

    def replay(self, model: Model, **generators: Any) -> Iterator[Any]:
        """`restore`, then yield each of `batches` with the generators as they were for it.

        A tensor that was on a GPU comes on the device that `model` now has in that one's place.
        """
        self.restore(model, **generators)
        live = _tensors_of(as_module(model))
        saved_names, live_names = comparable_names(self._tensors, live)
        now = {live_names[name]: tensor.device for name, tensor in live.items()}
        moves = {home_of(each): now[saved_names[name]] for name, each in self._tensors.items()}
        otherwise = next(iter(now.values()), torch.device("cpu"))
        for batch, states in zip(self.batches, self._generators, strict=True):
            Generators(generators).restore(states)
            yield sent_home(batch, lambda home: moves.get(home, otherwise))


def load_incident(path: str | os.PathLike[str]) -> StoredIncident:
    """Read a file that `StepGuard.watch(dump=...)` wrote. No pickled code is run.

    Args:
        path: an `incident-step-*.pt` file, as `Incident.path` names it.

    Returns:
        The step's `batches`, `report` and `origin`. Its `restore(model)` puts the weights back.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> guard = StepGuard(model, optimizer)
        >>> for batch in guard.watch([torch.ones(2), torch.zeros(2)], dump="incidents"):
        ...     optimizer.zero_grad()
        ...     (loss := model(batch.log())).backward()
        ...     _ = guard.step(loss)
        >>> load_incident(guard.incidents[0].path).batches
        [tensor([0., 0.])]
    """
    path = Path(path)
    if path.is_dir():
        files = sorted(each.name for each in path.glob("incident-*.pt"))
        raise IsADirectoryError(f"{path} is a folder. Its incidents: {listing(files) or 'none'}")
    with open(path, "rb") as file:
        try:
            contents = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError) as error:
            raise ValueError(f"{path} is not an incident, or is cut short or damaged") from error
    if not isinstance(contents, dict) or contents.get("kind") != _KIND:
        raise ValueError(f"{path} is a torch file, but not an incident of StepGuard.watch")
    require_known_format(contents, ValueError)
    step, cause, report, origin, reproduced, note, batches, states = map(contents.get, _FIELDS)
    origin = origin and StoredOrigin(origin)
    described = step, cause, report, origin, reproduced, note
    return StoredIncident(*described, loaded(batches), path, loaded(states), contents["tensors"])  # type: ignore[arg-type]


def scene_if_possible(
    step: int, model: nn.Module, batches: Sequence[Any], states: Sequence[States]
) -> dict[str, Any] | None:
    """What a dump needs of a step's beginning, copied to the host."""
    try:
        tensors = {name: stored(tensor) for name, tensor in _tensors_of(model).items()}
        items, generators = stored(list(batches)), stored(list(states))
    except (MemoryError, RuntimeError) as error:
        logger.warning("step %d cannot be saved: %s", step, error)
        return None
    return {"tensors": tensors, "batches": items, "generators": generators}


def save_if_possible(incident: Incident, scene: dict[str, Any], folder: Path) -> None:
    """A full disk must not end the run."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
    try:
        incident.path = _save(incident, scene, folder, rank)
    except (OSError, RuntimeError) as error:
        incident.note += f" It could not be saved in {folder}: {error}"


def _save(incident: Incident, scene: dict[str, Any], folder: Path, rank: int | None) -> Path:
    """Under a name that no earlier run has taken."""
    stem = f"incident-step-{incident.step:06}" + ("" if rank is None else f"-rank-{rank}")
    path, tries = folder / f"{stem}.pt", 1
    while path.exists():
        path = folder / f"{stem}-{(tries := tries + 1)}.pt"
    described = {name: getattr(incident, name) for name in ("step", "cause", "reproduced", "note")}
    described.update(
        report=str(incident.report), origin=incident.origin and incident.origin.to_dict()
    )
    with written_whole(path) as file:
        try:
            torch.save({FORMAT_KEY: FORMAT_VERSION, "kind": _KIND, **described, **scene}, file)
        except RuntimeError as error:
            # After a write has failed, torch tries to end the archive, and raises about that.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
    return path


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """With the buffers that a `state_dict` leaves out. Of a `DTensor`, this rank's shard."""
    return {
        name: (dense_values(tensor) if is_dtensor(tensor) else tensor).detach()
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if not nn.parameter.is_lazy(tensor)
    }
