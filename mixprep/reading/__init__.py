"""Streams the steps of an index into a training run. It needs only NumPy and pyarrow."""
