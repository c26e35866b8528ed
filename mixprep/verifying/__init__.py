"""Checks a stored dataset for damage."""
