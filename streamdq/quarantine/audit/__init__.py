"""Verifies, by reading a gate's topics, that no record is lost or duplicated."""
