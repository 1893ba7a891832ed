"""What the processes of a run have found, as the closing line and as JSON."""

from __future__ import annotations

import dataclasses
import faulthandler
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from numguard._core import gateway
from numguard._core.files import written_whole
from numguard._text import counted, wants_color
from numguard.tracing import Origin
from numguard.tracing.origin import short_place

JSON_FORMAT = 1


@dataclasses.dataclass
class Outcome:
    """Of one process."""

    harms: list[Origin] = dataclasses.field(default_factory=list)
    escapes: list[Origin] = dataclasses.field(default_factory=list)
    swallowed: list[Origin] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)
    ops: int = 0
    steps: int = 0
    stops_the_run: bool = False
    bad_step: str = ""  # what --fast has to say of one, which counts if there is no harm

    @property
    def is_bad(self) -> bool:
        return bool(self.harms or self.bad_step)


def together(outcomes: Sequence[Outcome]) -> Outcome:
    def distinct(lists: Iterable[list[Origin]]) -> list[Origin]:
        origins = [origin for each in lists for origin in each]
        # A rank that only received the value has less to tell.
        origins.sort(key=lambda origin: origin.cause == "rank")
        first = {origin.line: origin for origin in reversed(origins)}
        return [origin for origin in origins if first[origin.line] is origin]

    return Outcome(
        harms=distinct(each.harms for each in outcomes),
        escapes=distinct(each.escapes for each in outcomes),
        swallowed=distinct(each.swallowed for each in outcomes),
        unseen=list(dict.fromkeys(text for each in outcomes for text in each.unseen)),
        ops=sum(each.ops for each in outcomes),
        steps=max(each.steps for each in outcomes),
        bad_step=next((each.bad_step for each in outcomes if each.bad_step), ""),
    )


def closing_line(outcome: Outcome, processes: int) -> str:
    found = outcome.bad_step or "found no harm"
    if outcome.harms:
        first = outcome.harms[0]
        place = short_place(first.filename, first.lineno)
        where = first.op + (f" at {place}" if place else "")
        many = f" from {len(outcome.harms)} lines, first" if len(outcome.harms) > 1 else ""
        found = f"found harm{many} from {where}"
    if outcome.escapes:
        found += f", {counted(len(outcome.escapes), 'escaped value')}"
    if outcome.swallowed:
        found += f", {counted(len(outcome.swallowed), 'swallowed value')}"
    traced = f"traced {counted(outcome.ops, 'op')} and {counted(outcome.steps, 'optimizer step')}"
    if processes > 1:
        traced += f" in {processes} processes"
    return " ".join("; ".join([found, traced, *outcome.unseen]).splitlines())


def write_json(path: Path, outcome: Outcome, processes: int, status: int) -> None:
    report: dict[str, Any] = {
        "format": JSON_FORMAT,
        "exit_status": status,
        "summary": closing_line(outcome, processes),
        "harms": [each.to_dict() for each in outcome.harms],
        "escapes": [each.to_dict() for each in outcome.escapes],
        "swallowed": [each.to_dict() for each in outcome.swallowed],
        "bad_step": None if outcome.harms else outcome.bad_step or None,
        "ops": outcome.ops,
        "steps": outcome.steps,
        "processes": processes,
        "unseen": outcome.unseen,
    }
    write_report(path, report)


def write_report(path: Path, report: dict[str, Any]) -> None:
    write_whole(path, (json.dumps(report, indent=2, allow_nan=False) + "\n").encode())


def write_whole(path: Path, contents: bytes) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(contents)
        return
    with written_whole(path.resolve()) as file:
        file.write(contents)


def explain_crashes(option: str) -> None:
    """A NaN can crash a kernel before any step is checked, as in grid_sample's backward."""
    if not faulthandler.is_enabled():
        gateway.call(
            "say_on_crash",
            "numguard: the script died of a signal, at the lines above. A NaN or a bad index can "
            f"crash a kernel: run it without {option} to name the line that made it\n",
        )
        faulthandler.enable(2)


def report(origin: Origin, lead: str = "") -> None:
    say(lead + origin.format(color=wants_color(sys.__stderr__)), gap="\n")


def say(text: str, gap: str = "") -> None:
    """On the real standard error, which the script may have redirected or closed."""
    rank = f" (rank {os.environ['RANK']})" if "RANK" in os.environ else ""
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()
    # One write, so that the reports of several ranks do not interleave.
    os.write(2, f"{gap}numguard{rank}: {text}\n".encode(errors="backslashreplace"))
