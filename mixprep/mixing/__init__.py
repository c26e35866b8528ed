"""Takes rows from several sources at exact ratios, and stores them in one order."""
