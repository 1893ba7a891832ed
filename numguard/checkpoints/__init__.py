"""Finds bad values and misfit optimizer state in saved files, without running their code."""

from numguard.checkpoints.findings import FileReport, Finding
from numguard.checkpoints.scan import check_file

__all__ = ["FileReport", "Finding", "check_file"]
