"""`CheckedDataset`: finds a bad sample where its index is still known."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from numguard import ledger
from numguard._text import MOST_LISTED
from numguard._trees import NamePatterns, named_leaves
from numguard.errors import NonFiniteError, NumguardError
from numguard.ops.finite.check import check_finite_

_MODES = ("raise", "warn", "skip")
_REPEATED_PART = re.compile(r"(?<=.)\[\d+\]")


class CheckedDataset(Dataset[Any]):
    """`dataset`, with each sample checked for NaN and inf as it is loaded.

    The result is map-style or iterable as `dataset` is, and has its other attributes.

    Args:
        dataset: a map-style or iterable dataset.
        on_bad: "raise"; "warn", which returns the sample as it is; or "skip", which warns and
            takes the next good sample.
        ignore: fields in which NaN is meant, named as in the messages: `depth`, `targets.mesh`,
            `[1]`. A name covers everything inside it, and `*` is a wildcard.

    Example:
        >>> samples = [{"pose": torch.eye(4)}, {"pose": torch.eye(4) / 0}]
        >>> CheckedDataset(samples)[1]
        Traceback (most recent call last):
        numguard.NonFiniteError: dataset[1]: 1 of 1 tensor is not finite ...
    """

    def __new__(cls, dataset: Any = None, **options: Any) -> CheckedDataset:
        # A DataLoader tells the two kinds apart by class. Unpickling passes no dataset.
        streams = isinstance(dataset, IterableDataset) or (
            isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__")
        )
        return object.__new__(_CheckedStream if streams and cls is CheckedDataset else cls)

    def __init__(
        self,
        dataset: Any,
        *,
        on_bad: Literal["raise", "warn", "skip"] = "raise",
        ignore: str | Iterable[str] = (),
    ) -> None:
        if on_bad not in _MODES:
            raise ValueError(f'on_bad must be "raise", "warn" or "skip", not {on_bad!r}')
        if not hasattr(dataset, "__getitem__") and not isinstance(dataset, Iterable):
            raise TypeError(f"dataset can be neither indexed nor iterated: it is {dataset!r}")
        self.dataset = dataset
        self.on_bad = on_bad
        self._ignore = NamePatterns(ignore)
        self._opaque_fields: set[str] = set()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        errors: list[NumguardError] = []
        for candidate in self._indices_from(index):
            try:
                return self._load(candidate)
            except NumguardError as error:
                if self.on_bad != "skip":
                    raise
                # Each sample of a long bad stretch is named anyway, when its own turn comes.
                if len(errors) < MOST_LISTED:
                    errors.append(error)
                    _warn_of_skip(error)
        first_error = errors[0]
        first_error.args = (f"{first_error}\nNo good sample could be found to take its place.",)
        raise first_error

    def __iter__(self) -> Iterator[Any]:
        # Python's fallback would take an IndexOutOfBoundsError for the end of the data.
        return (self[index] for index in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        # Not the private ones: a forwarded `__getitems__` would let batches bypass the check.
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def _indices_from(self, index: Any) -> Iterator[Any]:
        yield index
        try:
            start, count = operator.index(index), len(self)
        except TypeError:  # a string key, or a dataset of unknown length, has no next sample
            return
        for offset in range(1, count):
            yield (start + offset) % count

    def _load(self, index: Any) -> Any:
        place = f"dataset[{index!r}]" if isinstance(index, str) else f"dataset[{index}]"
        try:
            sample = self.dataset[index]
        except NumguardError as error:
            _add_place(error, place)
            raise
        self._check(sample, place)
        return sample

    def _check(self, sample: Any, place: str) -> None:
        leaves = named_leaves(sample, on_unknown=self._pass_over)
        checked = [(name or "sample", leaf) for name, leaf in leaves if name not in self._ignore]
        report = check_finite_(checked, on_bad="report")
        if report.ok:
            return
        message = (
            f"{place}: {report}\n"
            "Repair the sample or its loading code, or if this is meant, list the field in ignore."
        )
        if self.on_bad != "warn":
            raise NonFiniteError(message, report=report)
        ledger.warn(message)

    def _pass_over(self, name: str, item: Any) -> None:
        field = _REPEATED_PART.sub("[*]", name)
        if field not in self._opaque_fields and name not in self._ignore:
            self._opaque_fields.add(field)
            ledger.warn(
                f"CheckedDataset cannot look into {field or 'the sample'}, of type "
                f"{type(item).__qualname__}, and passes it over. List it in ignore to silence this."
            )


class _CheckedStream(CheckedDataset, IterableDataset[Any]):
    """What `CheckedDataset` makes of an iterable dataset."""

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("an iterable dataset cannot be indexed")

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        suffix = "" if worker is None else f" of worker {worker.id}"
        samples = iter(self.dataset)
        for position in itertools.count():
            place = f"dataset[{position}]{suffix}"
            try:
                sample = next(samples)
            except StopIteration:
                return
            except NumguardError as error:  # a generator that has raised is over, so no skipping
                _add_place(error, place)
                raise
            try:
                self._check(sample, place)
            except NonFiniteError as error:
                if self.on_bad != "skip":
                    raise
                _warn_of_skip(error)
            else:
                yield sample


def _warn_of_skip(error: NumguardError) -> None:
    ledger.warn(f"{error}\nSkipping to the next good sample.")


def _add_place(error: NumguardError, place: str) -> None:
    # In the message, since that is all that a DataLoader brings back from a worker.
    error.args = (f"while loading {place}: {error}",)
