"""Bounds-checked indexing."""

from numguard.ops.index.access import (
    safe_gather,
    safe_index,
    safe_index_add_,
    safe_index_select,
    safe_scatter_,
)

__all__ = ["safe_gather", "safe_index", "safe_index_add_", "safe_index_select", "safe_scatter_"]
