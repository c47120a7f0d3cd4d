"""A format decodes records to the documents that rules read."""
