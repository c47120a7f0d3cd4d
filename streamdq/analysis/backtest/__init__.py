"""Runs monitors over historical records."""
