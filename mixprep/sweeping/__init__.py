"""Choosing weights: `sweep` makes many small mixtures, and `fit` proposes weights from their losses."""
