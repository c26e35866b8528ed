"""Streams sources by weights that change during training. It needs no index."""
