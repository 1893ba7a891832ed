"""Seeing what happens: the dispatch mode, its scans, and the hooks into the rest of torch."""
