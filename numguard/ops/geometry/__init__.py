"""Projection and sampling."""
