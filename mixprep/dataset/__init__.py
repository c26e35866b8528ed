"""What a prepared dataset is: its manifest, its shards and its splits, and how it is committed."""
