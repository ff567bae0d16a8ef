"""The indexer: which compressed entries each token attends to."""
