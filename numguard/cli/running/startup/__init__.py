"""A folder for the `PYTHONPATH` of the processes that a guarded script starts."""
