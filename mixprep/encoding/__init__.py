"""Text to token ids, fast, and equal to what `AutoTokenizer` gives."""
