"""`cairn doctor`: whether a cluster or a machine can run a file, and how well a running model does."""
