"""Windowed monitors: records are reduced to mergeable aggregates, which give measurements, which open incidents."""
