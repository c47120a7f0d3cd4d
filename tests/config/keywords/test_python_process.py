"""Logging, signals and forks in and around the process of a check."""

import logging
import os
import select
import signal

import pytest

from streamdq.infra.checks.child import CheckFunction
from streamdq.infra.checks.process import CheckProcess, get_check_cpu_seconds, serialize_records
from tests.core.helpers import get_failed_rules

PAYLOAD = serialize_records([{}])
RULES = "checks: {custom: {python: {function: 'c.py:check', timeout: 3s}}}"


def test_log_records_reach_the_parent_without_exception_messages(file_writer, caplog, capfd):
    source = """
import logging
logger = logging.getLogger("cards")
logger.info("imported")
def check(record):
    logger.debug("below the level")
    for index in range(2000):
        logger.info("entry %d", index)
    try:
        int(record["card"])
    except ValueError:
        logger.exception("cannot parse")
"""
    file_writer("c.py", source)
    caplog.set_level(logging.INFO, "cards")
    assert get_failed_rules(RULES, [{"card": "SECRET"}]) == [[]]
    assert caplog.messages[:-1] == ["imported", *(f"entry {index}" for index in range(2000))]
    assert caplog.messages[-1].startswith("cannot parse\nValueError\n")
    assert "SECRET" not in caplog.text + capfd.readouterr().err


def test_a_check_can_terminate_a_process_that_it_forked(file_writer):
    source = """
import multiprocessing, time
def check(record):
    process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
    process.start()
    process.terminate()
    process.join()
    return process.exitcode == -15
"""
    file_writer("c.py", source)
    assert get_failed_rules(RULES, [{}] * 5) == [[]] * 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_can_call_a_check_despite_inherited_locks(file_writer, tmp_path):
    process, check = CheckProcess(), CheckFunction("c.py:check", tmp_path, False, False)
    process.load_function(check, file_writer("c.py", "def check(record): pass").read_bytes())
    with process._lock, process._queue_lock:
        if not (process_id := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(process.evaluate_records(check, PAYLOAD, 3000).evaluated_count - 1)
            finally:
                os._exit(1)
    assert os.waitpid(process_id, 0)[1] == 0
    assert process.evaluate_records(check, PAYLOAD, 3000).evaluated_count == 1


def test_the_cpu_time_of_running_checks_is_measured(tmp_path):
    process, check = CheckProcess(), CheckFunction("c.py:check", tmp_path, False, False)
    process.load_function(check, b"import time\ndef check(record):\n  while time.process_time() < 0.3: pass")
    process.evaluate_records(check, PAYLOAD, 60_000)
    assert get_check_cpu_seconds() > 0.25


def test_subprocesses_are_killed_when_the_process_of_a_check_exits(file_writer):
    source = """
import os, subprocess
def check(record):
    subprocess.Popen(["sleep", "20"], stdout=open("fifo", "w"))
    os._exit(1)
"""
    file_writer("c.py", source)
    os.mkfifo("fifo")
    with os.fdopen(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as fifo:
        assert get_failed_rules(RULES, [{}]) == [["custom"]]
        assert select.select([fifo], [], [], 5)[0]  # readable once every writer has exited
