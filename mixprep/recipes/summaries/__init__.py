"""The recipes of "Learning to summarize from human feedback", as CleanRL published them."""
