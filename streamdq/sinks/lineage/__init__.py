"""Reports runs of gates, checks and replays to a data catalogue, as OpenLineage events."""
