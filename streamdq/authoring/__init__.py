"""Tools for people who write configuration: lint, examples and editor schemas."""
