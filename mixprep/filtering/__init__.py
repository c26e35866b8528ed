"""Choosing rows: `where`, decontamination, duplicates and holdout. Arrays go in, and masks come out."""
