import subprocess
import sys

CRASHING_COMMAND = """
import streamdq.cli
streamdq.cli.streamdq.command("crash")(lambda: 1 / 0)
streamdq.cli.main()
"""


def test_an_unexpected_exception_does_not_exit_with_the_status_of_failed_data():
    result = subprocess.run([sys.executable, "-c", CRASHING_COMMAND, "crash"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "ZeroDivisionError" in result.stderr
