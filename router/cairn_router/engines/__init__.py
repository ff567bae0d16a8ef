"""One adapter for each kind of server, behind the `Engine` interface."""
