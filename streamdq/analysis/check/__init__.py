"""Evaluates rules on a file or a range of a topic, and reports the results."""
