"""Opening a dataset by its URL, in an object store or on the Hub."""
