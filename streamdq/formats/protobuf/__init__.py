"""Protobuf: its settings and its codec."""
