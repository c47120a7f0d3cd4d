"""Avro: its settings and its codec."""
