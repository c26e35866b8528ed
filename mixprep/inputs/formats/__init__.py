"""One module for each format. Each cuts a file into chunks, and parses a chunk into a batch."""
