"""Streams steps into a training run. It needs only NumPy, pyarrow and msgspec. Start at core.py."""
