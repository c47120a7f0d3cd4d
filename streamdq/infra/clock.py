"""The wall clock. The core never reads it, and takes times as arguments."""

import time


def get_now_ms() -> int:
    return int(time.time() * 1000)
