"""Scripts that know nothing of numguard, for the demo to run."""
