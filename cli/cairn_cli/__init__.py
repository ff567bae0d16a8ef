"""The `cairn` command, and the local runtime behind `cairn up` and `cairn route`."""
