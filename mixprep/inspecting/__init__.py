"""What a dataset holds, for a person to check: its audit, one row or one step."""
