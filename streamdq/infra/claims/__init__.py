"""Which record owns each unique id. The clean topic is the source of truth, and Redis is an index of its recent ids."""
