"""JSON: its settings and its codec."""
