"""Cairn's resources, as pydantic models."""
