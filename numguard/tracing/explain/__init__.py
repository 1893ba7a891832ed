"""Walking back from a bad element to the op that made it."""
