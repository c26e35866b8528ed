"""Other tools' mixture configs, translated to mixprep's with their own meanings and row counts."""
