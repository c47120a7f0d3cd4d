"""Drafts a rule file, from a profile of the data or from a schema."""
