"""Elementwise ops, norms and softmax."""
