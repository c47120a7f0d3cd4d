import json
import math
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest

from streamdq.cli.demo.clicks import generate_clicks
from streamdq.cli.demo.impressions import generate_impressions
from streamdq.cli.demo.traffic import RECORDS_PER_SECOND, generate_impressions_with_incident
from streamdq.cli.demo.worker import start_worker
from streamdq.core.errors import StreamdqError
from streamdq.infra.connections import Connections

ROOT = Path(__file__).parents[2]
EXIT_TIMEOUT_SECONDS = 10


@pytest.fixture
def demo_factory(tmp_path):
    """Start demos with `tmp_path` as their working, home and temporary directory."""
    with ExitStack() as exit_stack:

        def start_demo(*arguments, stdout=subprocess.PIPE, **variables):
            process_variables = {**os.environ, "HOME": str(tmp_path), "TMPDIR": str(tmp_path), **variables}
            command = [sys.executable, "-m", "streamdq", "demo", *arguments]
            demo = subprocess.Popen(
                command, cwd=tmp_path, env=process_variables, stdout=stdout, stderr=subprocess.PIPE, text=True
            )
            exit_stack.enter_context(demo)
            exit_stack.callback(demo.kill)
            return demo

        yield start_demo


def read_line_containing(text, demo):
    return next(line for line in demo.stdout if text in line)


def wait_for_child_processes(demo):
    read_line_containing("Metrics are at", demo)
    return psutil.Process(demo.pid).children(recursive=True)


def is_alive(process):
    """A zombie has exited: in a container, there may be no init process to reap an orphan."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_demo_quarantines_exactly_the_generated_faults(demo_factory):
    demo = demo_factory("--seconds", "2")
    output, errors = demo.communicate()

    assert (demo.returncode, errors) == (0, "")
    totals = re.search(r"([\d,]+) records sent: ([\d,]+) clean, ([\d,]+) quarantined\n", output)
    sent_count, clean_count, quarantined_count = (int(total.replace(",", "")) for total in totals.groups())
    sent_records = islice(generate_impressions(0, 1), sent_count)
    fault_counts = Counter(record.violated_rule for record in sent_records if record.violated_rule)
    assert (clean_count, quarantined_count) == (sent_count - fault_counts.total(), fault_counts.total())
    assert f"({max(fault_counts.values())})" in output.partition("Most failures:")[2]
    assert "\nClicks: " in output.partition("Most failures:")[2]
    assert "\x1b" not in output


def test_the_demo_simulates_an_incident_that_opens_and_resolves_and_invalid_clicks(demo_factory):
    demo = demo_factory("--seconds", "80")

    assert "fail_rate over 5s was" in read_line_containing("Incident opened: rejects", demo)
    assert read_line_containing("Incident recovered: rejects", demo)
    click_counts = (map(int, re.findall(r"\d+", line)) for line in demo.stdout if line.startswith("Clicks:"))
    assert any(map(all, click_counts))  # clean, orphan, bot and deferred


def test_each_generated_click_is_an_orphan_or_has_a_valid_impression_within_the_wait():
    impressions = islice(generate_impressions_with_incident(0), 12 * RECORDS_PER_SECOND)
    valid_impressions = (record for record in impressions if not record.violated_rule)
    times_by_id = {json.loads(record.value)["impression_id"]: record.timestamp for record in valid_impressions}
    clicks = islice(generate_clicks(generate_impressions_with_incident(0), 0), 30, 90)

    delays_ms = [
        click.timestamp - times_by_id.get(json.loads(click.value)["impression_id"], math.inf) for click in clicks
    ]
    assert Counter(round(delay_ms / 1000, 0) for delay_ms in delays_ms) == {1: 56, -1: 2, -math.inf: 2}


def test_the_demo_loads_rules_with_masks_references_and_the_name_of_its_own_gate(demo_factory):
    demo = demo_factory("--rules", ROOT / "rules/pipeline/clicks.yaml", "--rules", ROOT / "rules/ad-clicks.yaml")
    assert read_line_containing("Metrics are at", demo)


def test_the_demo_ignores_the_users_connections(demo_factory):
    with socket.create_server(("127.0.0.1", 0)) as user_listener:
        address = f"127.0.0.1:{user_listener.getsockname()[1]}"
        demo = demo_factory(
            STREAMDQ_KAFKA=address,
            STREAMDQ_REDIS=f"redis://{address}",
            STREAMDQ_HTTP=address,
            STREAMDQ_KAFKA_CONFIG="missing.properties",
        )
        assert read_line_containing("latest: ", demo)
        user_listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            user_listener.accept()


def test_demos_that_start_together_get_different_ports(demo_factory):
    demos = [demo_factory(), demo_factory()]
    assert len({read_line_containing("Metrics are at", demo) for demo in demos}) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_demo_with_a_summary_and_cleans_up(demo_factory, tmp_path, signal_number):
    demo = demo_factory()
    children = wait_for_child_processes(demo)
    demo.send_signal(signal_number)

    assert read_line_containing("records sent", demo)
    assert (demo.wait(), demo.stderr.read()) == (0, "")
    assert children and not any(child.is_running() for child in children)
    assert not list(tmp_path.iterdir())


def test_the_worker_does_not_outlive_a_killed_demo(demo_factory):
    demo = demo_factory()
    children = wait_for_child_processes(demo)
    [worker] = [child for child in children if "run" in child.cmdline()]
    assert is_alive(worker)
    demo.kill()
    assert demo.wait() == -signal.SIGKILL

    deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
    while (orphans := list(filter(is_alive, children))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for orphan in orphans:  # so that a failing test leaks no process
        with suppress(psutil.NoSuchProcess):
            orphan.kill()
    assert orphans == []


def test_the_demo_fails_when_its_worker_dies(demo_factory):
    demo = demo_factory()
    next(child for child in wait_for_child_processes(demo) if "run" in child.cmdline()).kill()

    assert demo.wait() == 2
    assert re.fullmatch(r"streamdq: the worker stopped: it got signal 9 .*\n", demo.stderr.read())


def test_a_worker_that_cannot_start_reports_its_cause(tmp_path):
    with start_worker([tmp_path / "missing.yaml"], Connections()) as worker:
        worker.process.wait()
        with pytest.raises(StreamdqError, match=r"the worker stopped: .*missing\.yaml"):
            worker.get("/readyz")


@pytest.mark.parametrize("columns", ["50", "100", "180"])
def test_a_terminal_shows_failing_rules_and_the_reasons_in_quarantine(demo_factory, columns):
    master_fd, slave_fd = pty.openpty()
    demo_factory(stdout=slave_fd, TERM="xterm", NO_COLOR="1", COLUMNS=columns, LINES="40")
    os.close(slave_fd)
    unmatched_patterns = {
        r"impression_id\.unique_within .*\d%",  # from /metrics
        r"Clicks: \d+ clean",
        "duplicate",  # from the quarantine topic
    }
    with os.fdopen(master_fd, encoding="utf-8") as terminal:
        while unmatched_patterns:
            line = terminal.readline()
            assert line
            unmatched_patterns = {pattern for pattern in unmatched_patterns if not re.search(pattern, line)}
