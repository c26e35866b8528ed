"""Functions from a batch of input rows to token columns. They do no I/O."""
