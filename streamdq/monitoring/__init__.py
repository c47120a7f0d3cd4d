"""Runs a gate's monitors and scheduled checks on one elected leader, and dispatches their alerts."""
