"""Deciding when a NaN or inf matters, and reporting it."""
