"""Re-evaluates quarantined records, and releases those that pass to the clean topic."""

from streamdq.replay.messages import Progress, Request, Result
from streamdq.replay.run import replay

__all__ = ["Progress", "Request", "Result", "replay"]
