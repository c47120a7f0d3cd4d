import time

TIMEOUT_SECONDS = 60  # only a failing test waits this long, so it can allow for a busy machine


def wait_until(condition, description):
    """Return the first truthy result of `condition`. `description` completes "timed out waiting until"."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.05)
    return result
