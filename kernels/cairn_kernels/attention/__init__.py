"""Split-K sparse attention over a window and a choice of compressed entries."""
