import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.harness import get_now_ms, wait_until
from tests.replay.helpers import build_process_env, make_order
from tests.services.webhook import run_webhook

WALKTHROUGH_DOC = (Path(__file__).parents[2] / "docs" / "walkthrough.md").read_text()


@pytest.mark.slow
def test_the_walkthrough_commands_print_the_documented_output(environment):
    old_producer = {"headers": [("producer", b"checkout-2.3")]}
    new_producer = {"headers": [("producer", b"checkout-2.4")]}
    valid_records = [make_order(order_id, "USD", **old_producer) for order_id in range(58)]
    lowercase_currency_records = [make_order(order_id, **new_producer) for order_id in range(100, 140)]
    negative_price_records = [make_order(order_id, "USD", -1, **old_producer) for order_id in (200, 201)]
    resent_record = make_order(100, "USD", **old_producer)
    rules = re.search(r"```yaml\n(.*?)```", WALKTHROUGH_DOC, re.DOTALL)[1]
    with run_webhook() as webhook:
        gate = environment.create_gate(rules, notify=[environment.create_sink("webhook", url=webhook.url)])
        (environment.directory / "orders.yaml").write_text(gate.topology_path.read_text())
        # Backdate these records, because monitors evaluate only complete windows.
        gate.send([replace(record, timestamp=get_now_ms() - 15_000) for record in valid_records])
        environment.start_worker(gate).wait_until_ready()
        gate.process_records([*lowercase_currency_records, *negative_price_records, resent_record])
        wait_until(lambda: webhook.accepted_payloads, "the monitor sends an alert")

    steps = re.findall(r"^\$ (.*)\n((?:[^$`].*\n)*)", WALKTHROUGH_DOC, re.MULTILINE)
    assert len(steps) == WALKTHROUGH_DOC.count("$ streamdq") > 0
    for command_line, documented_output in steps:
        arguments = [sys.executable, "-m", *shlex.split(command_line)]
        result = subprocess.run(
            arguments, cwd=environment.directory, env=build_process_env(environment), capture_output=True, text=True
        )
        output = result.stdout + result.stderr
        assert result.returncode == command_line.startswith("streamdq check"), output
        for expected in documented_output.splitlines():
            assert re.search(".*".join(map(re.escape, expected.split("..."))), output), command_line
