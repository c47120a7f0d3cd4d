import json
from pathlib import Path

from click.testing import CliRunner

from streamdq.cli import streamdq
from tests.sources.support import encode_json_lines


def write_input_file(name, content):
    """Write `content` to the file `name` and return `name`. Records are encoded as JSON Lines."""
    data = content.encode() if isinstance(content, str) else content
    Path(name).write_bytes(data if isinstance(data, bytes) else encode_json_lines(data))
    return name


def run_cli(*arguments, **settings):
    return CliRunner().invoke(streamdq, arguments, catch_exceptions=False, standalone_mode=False, **settings)


def run_cli_json(*arguments, **settings):
    return json.loads(run_cli(*arguments, "--json", **settings).stdout)
