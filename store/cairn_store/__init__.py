"""Every Redis key and record. docs/architecture.md describes the format."""
