"""`cairn check`: probes for context that is lost with no error."""
