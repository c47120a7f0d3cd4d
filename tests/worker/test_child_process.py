"""The parent's handling of a child that fails or does not respond."""

import asyncio
import sys

from streamdq.worker.child_process import ChildProcess
from streamdq.worker.messages import ChildConfig
from tests.harness.polling import TIMEOUT_SECONDS


def run_child_until_logged(monkeypatch, caplog, arguments, messages, snapshots=()):
    """For each of `messages`: start an on-demand child, wait until the message is logged, and stop the child."""
    monkeypatch.setattr(sys, "orig_argv", [sys.executable, *arguments])
    caplog.set_level("INFO", "streamdq")

    async def run_child():
        child = ChildProcess(1, ChildConfig("0.0.0", is_permanent=False))
        for message in messages:
            child.assign_gates(set(), snapshots, is_needed=True)
            while message not in caplog.text:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)  # lets the parent send its first messages
            await child.stop()

    asyncio.run(asyncio.wait_for(run_child(), TIMEOUT_SECONDS))


def test_the_backoff_of_a_crashing_child_grows_across_scale_downs(monkeypatch, caplog):
    messages = [f"restarting it in {seconds} s" for seconds in (10, 20, 40)]
    run_child_until_logged(monkeypatch, caplog, ["-c", "raise SystemExit(3)"], messages)
    assert caplog.text.count("Worker 1 is process") == 3


def test_a_child_that_reads_no_message_can_be_stopped(monkeypatch, caplog):
    arguments = ["-c", "import signal; signal.pause()"]
    run_child_until_logged(monkeypatch, caplog, arguments, ["Worker 1 is process"], snapshots=[bytes(10_000_000)])
    assert "ERROR" not in caplog.text


def test_a_child_with_another_version_of_streamdq_does_not_start(monkeypatch, caplog):
    run_child_until_logged(monkeypatch, caplog, ["-m", "streamdq", "run", "gate.yaml"], ["Worker 1 ended"])
    assert "is installed, but the parent runs 0.0.0" in caplog.text
