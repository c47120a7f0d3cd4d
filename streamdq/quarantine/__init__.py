"""Selects a gate's open quarantined records, and summarizes, shows, exports or discards them."""

from streamdq.quarantine.reader import QuarantineReader
from streamdq.quarantine.selection import Selection

__all__ = ["QuarantineReader", "Selection"]
