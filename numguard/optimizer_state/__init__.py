"""Saving, matching and checking optimizer state, for training and for checkpoints."""
