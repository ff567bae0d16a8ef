"""Every Redis key and record. docs/reference.md describes the format."""
