"""Replaying a trace through the router's own placement, against simulated workers."""
