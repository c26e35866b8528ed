"""Conversations and preference pairs: from rows to messages, to text with spans, to tokens."""
