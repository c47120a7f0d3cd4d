"""The peak memory of a process."""

import re
import subprocess
import sys
from pathlib import Path

_REPORT_AT_EXIT = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))\n"
RUN_CLI = "import runpy; runpy.run_module('streamdq', run_name='__main__')"


def get_peak_megabytes(process):
    return _parse_peak_megabytes(Path(f"/proc/{process.pid}/status").read_text())


def run_and_measure(program, *arguments):
    """Run Python source in a new process. Return its output and its peak resident memory in MB."""
    command = [sys.executable, "-c", _REPORT_AT_EXIT + program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout.rpartition("Name:\t")[0], _parse_peak_megabytes(result.stdout)


def _parse_peak_megabytes(status_text):
    return int(re.search(r"VmHWM:\s*(\d+) kB", status_text)[1]) * 1024 // 10**6
