"""Bytes only: locations, folders on a disk or in a store, the cache, and outputs that appear whole."""
