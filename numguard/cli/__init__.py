"""The `numguard` command."""
