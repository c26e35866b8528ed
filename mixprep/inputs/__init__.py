"""Input files as batches of rows."""
