"""Running a bad step again under `trace`, to name its line. A replay never changes the run."""
