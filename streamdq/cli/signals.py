"""Signal handling for commands that run until SIGINT or SIGTERM."""

import signal
from collections.abc import Callable


def install_stop_signal_handlers() -> Callable[[], bool]:
    """Return `is_interrupted()`. A signal is only recorded, so that it cannot abort start-up or clean-up."""
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda received_signal, _: received_signals.append(received_signal))
    return lambda: bool(received_signals)
