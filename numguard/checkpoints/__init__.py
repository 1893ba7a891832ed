"""Finds bad values and misfit optimizer state in saved files, without running their code."""

from numguard.checkpoints.file_check import check_file
from numguard.checkpoints.findings import FileReport, Finding

__all__ = ["FileReport", "Finding", "check_file"]
