"""Talking to the Hub, and fetching datasets from it or from an object store."""
