"""Writes a prepared dataset in the formats of other tools."""
