"""Guarding a loop that somebody else wrote."""
