"""The lookups of `exists_in`: an index of another topic in Redis, and scans of that topic."""
