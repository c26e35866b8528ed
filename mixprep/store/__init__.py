"""The prepared dataset on disk: its manifest, its shards, and how it is written and opened."""
