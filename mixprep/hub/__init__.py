"""Publishes datasets on the Hugging Face Hub, and fetches them from there or from an object store."""
