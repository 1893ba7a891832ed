"""Finds bad values and misfit optimizer state in saved files, without running their code."""

from numguard._pickles import name_publicly
from numguard.checkpoints.file_check import check_file
from numguard.checkpoints.findings import FileReport, Finding
from numguard.checkpoints.folder_check import FolderReport, check_folder

__all__ = ["FileReport", "Finding", "FolderReport", "check_file", "check_folder"]
name_publicly(globals(), __name__)
