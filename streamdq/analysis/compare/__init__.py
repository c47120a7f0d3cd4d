"""Compares two sources, or the verdicts of two rule sets on one source."""
