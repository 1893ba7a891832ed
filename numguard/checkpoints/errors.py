"""The ways in which a file can fail to be read."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from numguard.errors import NumguardError

# A pickled module takes three levels for each level of submodules.
MAX_DEPTH = 200


class UnreadableError(NumguardError):
    """The file cannot be checked. The message is one line that says why."""


class ForeignFileError(UnreadableError):
    """The file is no checkpoint at all, which in a folder is no cause for complaint."""


class MissingContentError(ForeignFileError):
    """The file is empty, packed or a pointer, so only its name says what it should hold."""


class NestedTooDeeplyError(UnreadableError):
    def __init__(self, message: str = f"nested more than {MAX_DEPTH} levels deep") -> None:
        super().__init__(message)


# What ordinary code raises when a file gives it a value of the wrong type, size or count.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


@contextlib.contextmanager
def reading(complaint: str = "its records do not fit together") -> Iterator[None]:
    """Turns what a file can make a reader raise into an `UnreadableError`."""
    try:
        yield
    except RecursionError as error:
        raise NestedTooDeeplyError from error
    except MALFORMED as error:
        raise UnreadableError(f"damaged: {complaint}") from error
