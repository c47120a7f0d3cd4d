import gc
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from streamdq import Judge, StreamdqError, Unavailable, load_rules
from streamdq.infra import plugins
from streamdq.infra.checks import process as check_process
from tests.harness import wait_until

CHECK_SOURCE = """
import ctypes, functools, os, pathlib, re, socket, subprocess, threading, time, streamdq
DIRECTORY = pathlib.Path(__file__).parent
with open(DIRECTORY / "loads", "a") as file:
    print(os.getpid(), file=file)
LOCK = threading.Lock()

def return_at_once(): pass
def loop_forever():
    while True: pass
def sleep_forever(): time.sleep(1000)
def read_socket():
    reader, writer = socket.socketpair()
    reader.recv(1)
def match_regex(): re.match("(a+)+$", "a" * 100 + "b")
def swallow_exceptions():
    while True:
        try: loop_forever()
        except Exception: pass
def swallow_everything():
    while True:
        try: loop_forever()
        except BaseException: pass
def pass_after_interruption():
    try: sleep_forever()
    except BaseException: pass
def loop_in_c(): sum(range(10**15))
def raise_keyboard_interrupt(): raise KeyboardInterrupt
def exit_process(): os._exit(7)
def keep_lock():
    LOCK.acquire()
    sleep_forever()
def report_service_outage():
    try: read_socket()
    except OSError: raise streamdq.Unavailable("no response", "geo")
def report_loop_as_outage():
    try: loop_forever()
    except BaseException: raise streamdq.Unavailable("no response", "geo")
def connect(name="geo"): return socket.create_connection(("localhost", int((DIRECTORY / name).read_text())))
def call_service(request=b"?", name="geo"):
    with connect(name) as connection:
        connection.sendall(request)
        return connection.recv(1) == b"+"
def send_ignored_request(): return call_service(b"!")
def call_cache(): return call_service(name="cache")
def call_cache_and_service(): return call_cache() and call_service()
def call_service_and_loop(): return call_service() and loop_forever()
call_service_once = functools.cache(call_service)
def retry_service(pause=lambda: time.sleep(1000), ignored_errors=ConnectionError):
    while True:
        try:
            if call_service(): return
            pause()
        except ignored_errors:
            try: pause()
            except ignored_errors: pass
def retry_in_busy_loop(): retry_service(return_at_once)
def retry_until_killed(): retry_service(ignored_errors=BaseException)
def retry_database():
    try: raise type("OperationalError", (Exception,), {})
    except Exception: sleep_forever()
def start_client_process():
    script = f"exec 3< /dev/tcp/127.0.0.1/{(DIRECTORY / 'geo').read_text()}; echo connected; read <&3"
    process = subprocess.Popen(["bash", "-c", script], stdout=subprocess.PIPE)
    process.stdout.readline()
    return process
get_pooled_connection = functools.cache(connect)
def call_service_in_c(request=b"?"):
    descriptor = get_pooled_connection().fileno()
    os.write(descriptor, request)
    return os.read(descriptor, 1) == b"+"
def send_ignored_request_in_c(): return call_service_in_c(b"!")
def sleep_briefly(): time.sleep(0.02)
def compute_briefly():
    (DIRECTORY / "entered").touch()
    end = time.process_time() + 0.1
    while time.process_time() < end: pass
def announce_and_loop_in_c():
    (DIRECTORY / "entered").touch()
    loop_in_c()

def python(record):
    with LOCK: pass
    return globals()[record["action"]]()
def python_batch(records): return [python(record) for record in records]
"""
RESPONSE_TIMEOUT = "300ms"  # for a test in which a service must respond in time


@pytest.fixture(autouse=True)
def check_file(file_writer):
    file_writer("c.py", CHECK_SOURCE)


@pytest.fixture
def short_grace_period(monkeypatch):
    monkeypatch.setattr(check_process, "_GRACE_SECONDS", 0.1)


def write_rules(keyword="python", timeout="100ms"):
    Path("rules.yaml").write_text(f"checks: {{c: {{{keyword}: {{function: 'c.py:{keyword}', timeout: {timeout}}}}}}}")
    return "rules.yaml"


def create_judge(keyword="python", timeout="100ms"):
    return Judge(load_rules(write_rules(keyword, timeout)))


def get_messages(judge, *actions):
    verdicts = judge.judge([{"action": action} for action in actions])
    return [verdict.violations[0]["message"] if verdict.violations else None for verdict in verdicts]


def get_loading_process_ids():
    return list(map(int, Path("loads").read_text().split()))


def get_live_process_ids():
    """A zombie has ended. If it is an orphan, reaping it is up to process 1."""
    statuses = {process.pid: process.info["status"] for process in psutil.process_iter(["status"])}
    return [pid for pid in get_loading_process_ids() if statuses.get(pid) not in (None, psutil.STATUS_ZOMBIE)]


@pytest.mark.parametrize(
    ("keyword", "hanging_actions"),
    [
        ("python", ["match_regex", "swallow_exceptions", "report_loop_as_outage"]),
        ("python_batch", ["loop_forever"]),
    ],
)
def test_a_call_that_computes_fails_only_its_record_and_the_file_is_not_run_again(keyword, hanging_actions):
    actions = [action for hanging_action in hanging_actions for action in (hanging_action, "return_at_once")]
    expected_messages = [f"{keyword} timed out after 100ms", None] * len(hanging_actions)
    assert get_messages(create_judge(keyword), *actions) == expected_messages
    assert len(get_loading_process_ids()) == 1


@pytest.mark.parametrize(
    ("keyword", "action"), [("python", "read_socket"), ("python_batch", "pass_after_interruption")]
)
def test_a_call_that_waits_without_the_network_fails_its_record_before_any_has_passed(keyword, action):
    assert get_messages(create_judge(keyword), action) == [f"{keyword} timed out after 100ms"]


@pytest.mark.parametrize(
    ("keyword", "action", "message"),
    [
        ("python", "swallow_everything", "timed out after 100ms"),
        ("python_batch", "loop_in_c", "timed out after 100ms"),
        ("python", "keep_lock", "timed out after 100ms"),
        ("python", "exit_process", "ended its process with exit status 7"),
        ("python_batch", "exit_process", "ended its process with exit status 7"),
        ("python", "raise_keyboard_interrupt", "raised KeyboardInterrupt"),
        ("python_batch", "raise_keyboard_interrupt", "raised KeyboardInterrupt"),
    ],
)
def test_a_call_that_disables_its_process_fails_only_its_record_and_leaks_no_process(
    keyword, action, message, short_grace_period
):
    judge = create_judge(keyword)
    assert get_messages(judge, "return_at_once", action, "return_at_once") == [None, f"{keyword} {message}", None]
    assert len(get_live_process_ids()) <= 1


def test_many_hanging_records_leak_no_thread_or_descriptor():
    judge, process = create_judge(timeout="1ms"), psutil.Process()
    get_messages(judge, "return_at_once")
    descriptor_count = process.num_fds()
    assert all(get_messages(judge, *["loop_forever"] * 2, *["exit_process"] * 2))
    assert get_messages(judge, "return_at_once") == [None]
    assert process.num_fds() <= descriptor_count
    assert [psutil.Process(pid).num_threads() for pid in get_live_process_ids()] == [1]


def test_the_timeout_applies_to_each_call_and_other_threads_get_a_time_slice():
    judge = create_judge(timeout="300ms")
    with ThreadPoolExecutor() as pool:
        long_batch = pool.submit(get_messages, judge, "compute_briefly", *["sleep_briefly"] * 100)
        wait_until(Path("entered").exists, "the long batch starts")
        assert get_messages(create_judge(timeout="300ms"), "return_at_once") == [None]
        assert not long_batch.done()
        assert long_batch.result() == [None] * 101


@pytest.mark.parametrize("keyword", ["python", "python_batch"])
def test_a_check_that_reports_its_interrupted_request_as_unavailable_causes_an_outage(keyword):
    with pytest.raises(Unavailable, match=r"^geo: no response$"):
        get_messages(create_judge(keyword), "report_service_outage")


class Service(socketserver.ThreadingTCPServer):
    """Responds to each request of one byte with `response`, but never to `!`."""

    daemon_threads, response = True, b"+"

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), None)
        Path(name).write_text(str(self.server_address[1]))
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def finish_request(self, connection, _):
        with suppress(ConnectionError):
            while request := connection.recv(1):
                connection.sendall(b"" if request == b"!" else self.response)

    def refuse_connections(self):
        self.shutdown()
        self.socket.shutdown(socket.SHUT_RD)


@pytest.fixture
def service():
    with Service("geo") as service, Service("cache") as cache:
        yield service
        service.shutdown()
        cache.shutdown()


@pytest.mark.parametrize("action", ["call_service", "call_service_in_c"])
def test_an_unresponsive_service_is_an_outage_if_the_passing_records_do_not_need_it(action, service):
    service.response = b""
    with pytest.raises(Unavailable, match=rf"after 100ms while using 127.0.0.1:{service.server_address[1]}, which"):
        get_messages(create_judge(), "return_at_once", action)


def test_a_response_from_another_service_is_no_evidence(service):
    service.response = b""
    with pytest.raises(Unavailable, match=rf"while using 127.0.0.1:{service.server_address[1]}, which"):
        get_messages(create_judge(timeout=RESPONSE_TIMEOUT), "call_cache", "call_cache_and_service")


def test_waiting_for_a_subprocess_that_has_a_connection_is_an_outage(service, file_writer):
    file_writer("c.py", f"{CHECK_SOURCE}\nwait_for_client = start_client_process().wait")
    with pytest.raises(Unavailable, match="while using"):
        get_messages(create_judge(), "wait_for_client")


def test_a_cached_response_is_no_evidence_that_a_service_responds(service):
    judge = create_judge(timeout=RESPONSE_TIMEOUT)
    assert get_messages(judge, "call_service_once") == [None]
    service.response = b""
    with pytest.raises(Unavailable, match="also on a record that passed before"):
        get_messages(judge, "call_service")
    service.response = b"+"
    assert get_messages(judge, "call_service") == [None]


def test_an_outage_in_a_large_first_batch_is_found_after_a_few_timeouts(service):
    service.response = b""
    with pytest.raises(Unavailable, match="while using"):
        get_messages(create_judge("python_batch"), *["call_service"] * 100)
    assert len(get_loading_process_ids()) <= 5  # each timeout ends a process


@pytest.mark.parametrize("action", ["retry_service", "retry_in_busy_loop", "retry_until_killed", "retry_database"])
def test_retrying_a_refused_connection_is_an_outage(action, service, short_grace_period):
    service.refuse_connections()
    with pytest.raises(Unavailable, match="while using"):
        get_messages(create_judge(), action)


def test_an_error_response_is_no_evidence_and_a_sensitive_field_hides_the_address(service):
    service.response = b"-"
    rules_path = Path(write_rules())
    rules_path.write_text(rules_path.read_text() + "\nfields: {action: {sensitive: true}}")
    with pytest.raises(Unavailable, match="while using a service, which"):
        get_messages(Judge(load_rules(rules_path)), "retry_service", "call_service")


@pytest.mark.parametrize(
    "actions",
    [
        ["call_service_in_c", *["return_at_once"] * 50, "send_ignored_request_in_c"],
        ["send_ignored_request", "call_service"],
    ],
)
def test_a_record_that_a_service_ignores_fails_if_the_service_responds_for_another(actions, service):
    message = f"python timed out after {RESPONSE_TIMEOUT}"
    expected_messages = [message if "ignored" in action else None for action in actions]
    assert get_messages(create_judge(timeout=RESPONSE_TIMEOUT), *actions) == expected_messages


@pytest.mark.parametrize("action", ["sleep_forever", "call_service_and_loop"])
def test_an_idle_or_finished_connection_does_not_make_a_hanging_record_an_outage(action, service, file_writer):
    file_writer("c.py", f"{CHECK_SOURCE}\ncall_service_in_c()")
    assert get_messages(create_judge(timeout=RESPONSE_TIMEOUT), action) == [
        f"python timed out after {RESPONSE_TIMEOUT}"
    ]


def test_a_killed_process_fails_no_record():
    judge = create_judge()
    os.kill(get_loading_process_ids()[0], signal.SIGKILL)
    assert get_messages(judge, "return_at_once") == [None]


def test_a_stopped_process_fails_no_record(short_grace_period):
    judge = create_judge(timeout="300ms")
    process = psutil.Process(get_loading_process_ids()[0])
    with ThreadPoolExecutor() as pool:
        messages = pool.submit(get_messages, judge, *["compute_briefly"] * 3)
        wait_until(Path("entered").exists, "the check runs")
        process.suspend()
        time.sleep(0.6)
        process.resume()
        assert messages.result() == [None] * 3
    assert len(get_loading_process_ids()) == 1


def test_a_process_that_is_starved_of_cpu_fails_no_record():
    judge = create_judge(timeout="200ms")
    process = psutil.Process(get_loading_process_ids()[0])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as competitor:
        try:
            for pinned_process in (process, psutil.Process(competitor.pid)):
                pinned_process.cpu_affinity(psutil.Process().cpu_affinity()[:1])
            process.nice(8)
            assert get_messages(judge, "compute_briefly") == [None]
        finally:
            competitor.kill()


@pytest.mark.parametrize(("signal_number", "exit_status"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
def test_a_signal_stops_a_command_and_its_hanging_check(signal_number, exit_status):
    Path("data.jsonl").write_text('{"action": "announce_and_loop_in_c"}')
    command = [sys.executable, "-m", "streamdq", "check", write_rules(timeout="1h"), "data.jsonl"]
    with subprocess.Popen(command, start_new_session=True) as process:
        wait_until(Path("entered").exists, "the check hangs")
        os.killpg(process.pid, signal_number)
        assert process.wait(10) == exit_status
    wait_until(lambda: not get_live_process_ids(), "the check's process ends")


def test_the_checks_of_one_file_share_its_globals(file_writer):
    file_writer("shared.py", "seen = []\ndef store(r): seen.append(r['action'])\ndef report(r): return seen[0]")
    file_writer("rules.yaml", "checks: {a: {python: 'shared.py:store'}, b: {python: './shared.py:report'}}")
    assert get_messages(Judge(load_rules("rules.yaml")), "stored") == ["stored"]


def test_a_timeout_must_be_positive():
    with pytest.raises(StreamdqError, match="timeout: must be greater than 0"):
        create_judge(timeout="0s")


def test_reloading_an_edited_file_leaks_no_process_or_module(file_writer):
    module_counts = []
    for version in range(3):
        file_writer("c.py", f"{CHECK_SOURCE}\n# version {version}")
        judge = create_judge()
        file_writer("fix.py", f"def fix(record): return {version}")
        assert plugins.load_function("fix", "fix.py:fix")({}) == version
        module_counts.append(sum(name.startswith("streamdq_file_") for name in list(sys.modules)))
    judge = create_judge()  # the file is unchanged, so it does not run again
    gc.collect()
    assert len(get_loading_process_ids()) == 3
    assert get_messages(judge, "return_at_once") == [None]
    assert get_live_process_ids() == get_loading_process_ids()[-1:]
    assert len(set(module_counts)) == 1


def test_a_deeply_nested_record_reaches_the_check():
    record = '{"action": "return_at_once", "list": ' + "[" * 495 + "]" * 495 + "}"
    assert create_judge().judge([record])[0].violations == []


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_program_starts_its_own_process():
    judge = create_judge()
    [condition] = judge._engine.rules.rules[0].conditions
    if not (fork_id := os.fork()):
        try:  # Polars may deadlock in a fork, so the fork calls only the check
            os._exit(len(condition._evaluator.evaluate_records([{"action": "return_at_once"}])))
        finally:
            os._exit(1)
    assert os.waitpid(fork_id, 0)[1] == 0
    assert get_messages(judge, "return_at_once") == [None]
    assert len(get_loading_process_ids()) == 2
