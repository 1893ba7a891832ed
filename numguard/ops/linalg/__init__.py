"""Guarded linear algebra, around torch's own routines."""
