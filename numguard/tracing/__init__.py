"""Finding the op that made a NaN or inf."""

from numguard._pickles import name_publicly
from numguard.tracing.origin import Frame, Origin, Step
from numguard.tracing.session import Trace, trace

__all__ = ["Frame", "Origin", "Step", "Trace", "trace"]
name_publicly(globals())
