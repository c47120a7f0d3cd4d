"""Loads and validates configuration files, without connecting to any service."""
