"""Choosing rows. Arrays go in and masks come out."""
