import json
import subprocess
import sys

import pytest

LOG_INJECTION_TEXT = "x\n2030-01-01 00:00:00,000 ERROR   forged\r\x1b[2K\u2028\x85\udc80"
PROGRAM = f"""
import logging, click
from streamdq.cli.logs import add_log_options

@click.command()
@add_log_options
def main():
    logging.getLogger("library").info("a URL with a password")
    logging.getLogger("streamdq.gate").info("routine")
    try:
        raise ValueError("sensitive".upper())
    except ValueError:
        logging.getLogger("streamdq.gate").exception("from %s", {LOG_INJECTION_TEXT!a})

main()
"""


def capture_log_lines(*flags, **variables):
    command = [sys.executable, "-c", PROGRAM, *flags]
    text = subprocess.run(command, env=variables, capture_output=True, check=True).stderr.decode()
    assert "password" not in text and "SENSITIVE" not in text
    return text.splitlines()


def test_logged_text_cannot_inject_entries_or_control_characters():
    lines = capture_log_lines("--log-level", "debug")
    assert [line[24:] for line in lines if not line.startswith("    | ")] == ["INFO    routine", "ERROR   from x"]
    assert all(line.isprintable() for line in lines)
    assert "    | ValueError" in lines


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--log-format=json", "--log-level=warning"], {}),
        ([], {"STREAMDQ_LOG_FORMAT": "json", "STREAMDQ_LOG_LEVEL": "WARNING"}),
    ],
)
def test_a_json_entry_is_one_line_with_the_text_intact(flags, variables):
    [entry] = map(json.loads, capture_log_lines(*flags, **variables))
    assert (entry["level"], entry["logger"], entry["time"][-1]) == ("error", "streamdq.gate", "Z")
    assert entry["message"].startswith(f"from {LOG_INJECTION_TEXT}\n")
