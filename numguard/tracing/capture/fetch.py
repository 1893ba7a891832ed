"""Where the bad values in a loader's batch came from: which sample, and which line."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset

from numguard._trees import ARRAYS, NUMBERS, batch_leaves
from numguard.ops.finite.check import all_finite
from numguard.reference.finite import is_bad
from numguard.tracing.capture.numpy_errors import NumpyError, NumpyErrors
from numguard.tracing.capture.recorder import Recorder
from numguard.tracing.origin import Origin, Step, number
from numguard.tracing.record.elements import first_of_each_kind
from numguard.tracing.record.events import Explanation, Summary

_MOST_NAMED = 8


def beneath_subsets(dataset: Any, indices: Any) -> tuple[Any, Any]:
    """A random split is a subset, whose own indices would mean nothing to the user."""
    while type(dataset) is Subset and list not in map(type, indices):
        dataset, indices = dataset.dataset, [dataset.indices[each] for each in indices]
    return dataset, indices


class Fetch:
    """Stands between a loader's fetcher and its dataset, to learn which sample is being read."""

    def __init__(self, fetcher: Any, indices: Any) -> None:
        self.log = NumpyErrors()
        self._dataset, self._collate = fetcher.dataset, fetcher.collate_fn
        self._stream = getattr(fetcher, "dataset_iter", None)
        self._is_batch = fetcher.auto_collation
        self._indices = indices if self._is_batch else [indices]
        if not hasattr(self._indices, "__getitem__"):
            self._indices = list(indices)
        self._samples: Sequence[Any] = ()
        self._dataset, self._indices = beneath_subsets(self._dataset, self._indices)

    def __getitems__(self, _: Any) -> Any:
        if read_all := getattr(self._dataset, "__getitems__", None):
            return read_all(self._indices)
        return list(map(self._read, self._indices))

    def __getitem__(self, _: Any) -> Any:
        return self._read(self._indices[0])

    def __next__(self) -> Any:
        self._begin_row()
        return next(self._stream)  # type: ignore[arg-type]

    def collate(self, samples: Any) -> Any:
        self.log.row = None
        if not self._is_batch:
            self._samples = [samples]
        elif isinstance(samples, list) and len(samples) <= len(self._indices):
            self._samples = list(samples)
        return self._collate(samples)

    def explain(self, recorder: Recorder, field: str, values: Tensor) -> Summary:
        """For one bad tensor of the batch. Call it with tracing paused."""
        bad_rows = [row for row, sample in enumerate(self._samples) if _is_bad(sample)]
        is_stacked = self._is_batch and values.shape[:1] == (len(self._samples),)
        rows = is_bad(values).reshape(len(values), -1).any(1).nonzero() if is_stacked else None
        if rows is None or not set(stacked := rows[:, 0].tolist()) <= set(bad_rows):
            return Summary(None, dict(self._explanations(recorder, field, values, 0, bad_rows)))
        found = (self._explanations(recorder, field, values[row], row, [row]) for row in stacked)
        numbers = torch.arange(len(values), device=values.device)
        groups = numbers.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)
        return Summary(groups, {key: each for row in found for key, each in row})

    def _read(self, index: Any) -> Any:
        self._begin_row()
        return self._dataset[index]

    def _begin_row(self) -> None:
        self.log.row = 0 if self.log.row is None else self.log.row + 1

    def _explanations(
        self, recorder: Recorder, field: str, values: Tensor, group: int, rows: list[int]
    ) -> Iterator[tuple[tuple[int, str], Explanation]]:
        """`rows` are the samples that the values may have come from."""
        operand, reader = recorder.history.reading(values), recorder.sites.here()
        assert operand is not None
        for kind, position in first_of_each_kind(values).items():
            origin = recorder.walk_back.explain(operand, position, reader).origin
            if origin.cause in ("input", "constant", "unseen") and (
                faults := self._candidates(rows, kind)
            ):
                origin = _made_by_numpy(origin, faults)
            if rows:
                origin = origin.noted("sample", self._describe(rows, field))
            is_known = len(rows) == 1 and self._stream is None
            sample = _plain_index(self._indices[rows[0]]) if is_known else None
            origin = dataclasses.replace(origin, sample=sample, batch_row=None)
            yield (group, kind), Explanation(origin, -1)

    def _candidates(self, rows: list[int], kind: str) -> list[NumpyError]:
        """The likeliest first: a line that also faults in a finite sample is probably harmless."""
        faults = self.log.faults
        own = {each: None for row in (*rows, None) for each in faults.get(row, ())}
        finite = [row for row, sample in enumerate(self._samples) if not _is_bad(sample)]
        harmless = {each for row in finite for each in faults.get(row, ())}
        return sorted((each for each in own if each.can_make(kind)), key=harmless.__contains__)

    def _describe(self, rows: list[int], field: str) -> str:
        dataset = type(self._dataset).__name__
        if self._stream is None:
            names = [f"dataset[{_plain_index(self._indices[row])!r}]" for row in rows]
            source = f"{' or '.join(names[:_MOST_NAMED])} of {dataset}"
        else:
            source = f"from {dataset}"
        row = f", row {rows[0]} of its batch" if len(rows) == 1 and self._is_batch else ""
        return source + row + (f", field {field}" if field else "")


def _is_bad(sample: Any) -> bool:
    return not all_finite([leaf for _, leaf in batch_leaves(sample, (*ARRAYS, *NUMBERS))])


def _plain_index(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else index


def _made_by_numpy(origin: Origin, faults: list[NumpyError]) -> Origin:
    fault, op = faults[0], f"numpy.{faults[0].op}"
    line, library = fault.site.line, fault.site.library_frame if fault.site.user_frames else None
    others = [("or", f"{x.problem} in numpy.{x.op}, at {x.site}") for x in faults[1:_MOST_NAMED]]
    return dataclasses.replace(
        origin,
        op=op,
        phase="input",
        filename=line[0],
        lineno=line[1],
        module=None,
        cause=fault.cause,
        hint=fault.hint,
        operands=(),
        path=(Step(op, "input", *line, None, origin.value, False, library),),
        stack=fault.site.stack,
        notes=(("numpy", f"{fault.problem} in {fault.op}"), *others),
        headline=f"{op} made {number(origin.value)} while the data was loaded",
    )
