"""The parts of `numguard run`."""
