"""The child processes of `streamdq run`: with --workers N, and on demand."""

import re
import sys
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.artifacts import run_tool
from tests.gate.traffic import RULES, TrafficGenerator
from tests.harness import Record, wait_until

TWO_WORKER_PROGRAM = ("-m", "streamdq", "run", "--workers", "2")
# Small batches make a few thousand records a backlog. The count falls only while the file SCALE_DOWN_PATH exists.
SCALING_CODE = """
import os
from streamdq.cli import main
from streamdq.infra.kafka import fetch
from streamdq.worker import child_process, load, scaling, supervisor

fetch.MAX_RECORDS = 20
child_process._ON_DEMAND_BACKOFF_SECONDS = 1, 600
load._CPU_BOUND_CORES = scaling._MIN_BACKLOG_SECONDS = scaling.QUIET_PERIOD_SECONDS = 0
scaling._TARGET_UTILIZATION = 1e9
supervisor.count_usable_cpus, supervisor._PROCESS_MEMORY_BYTES = lambda: 8, 1
record_loads = scaling.GateScaler.record_loads
scaling.GateScaler.record_loads = lambda *args: os.path.exists(os.environ["SCALE_DOWN_PATH"]) and record_loads(*args)
main()
"""


def get_child_processes(parent):
    """Return the most recent process of each worker, according to the parent's log."""
    pid_by_worker = dict(re.findall(r"Worker (\d+) is process (\d+)", parent.read_log()))
    return [psutil.Process(int(pid)) for pid in pid_by_worker.values()]


def wait_until_partitions_assigned(parent):
    wait_until(
        lambda: all(parent.get_metric("streamdq_assigned_partitions", worker=worker_id) == 1 for worker_id in "01"),
        "each process has a partition",
    )


def start_scaling_worker(environment, gate):
    scale_down_path = environment.directory / f"{gate.name}.scale-down"
    variables = {"STREAMDQ_WORKERS": "", "SCALE_DOWN_PATH": str(scale_down_path)}
    return environment.start_worker(gate, program=("-c", SCALING_CODE, "run"), **variables), scale_down_path


def send_until_scaled_up(environment, gate, traffic):
    def has_child_joined():
        if gate.get_lag() < 2000:
            traffic.send(1000)
        return environment.broker.get_member_count(gate.group) == 2

    wait_until(has_child_joined, "a child joins the group")


def list_series(worker):
    """Return the series of the record path, with repetitions."""
    prefixes = "streamdq_records", "streamdq_rule", "streamdq_gate_latency", "streamdq_waiting", "streamdq_worker"
    families = text_string_to_metric_families(worker.get("/metrics")[1])
    samples = [sample for family in families if family.name.startswith(prefixes) for sample in family.samples]
    return sorted((sample.name, sorted(sample.labels.items())) for sample in samples)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_child_processes_split_partitions_share_one_endpoint_and_are_restarted(environment):
    gate = environment.create_gate(RULES, partition_count=2)
    traffic = TrafficGenerator(gate, 2)
    parent = environment.start_worker(gate, program=TWO_WORKER_PROGRAM).wait_until_ready()
    wait_until_partitions_assigned(parent)
    traffic.send(1000)
    wait_until(lambda: parent.get_metric("streamdq_records_total") == 1000, "the record counts sum to 1000")
    assert all(parent.get_metric("streamdq_records_total", worker=worker_id) for worker_id in "01")
    assert run_tool("promtool", "check", "metrics", stdin=parent.get("/metrics")[1]) == ""
    assert parent.get_metric("streamdq_worker_up") == 2

    gate.rules_path.write_text("fields: {price: {min: invalid}}")  # the next child must not read this
    get_child_processes(parent)[0].kill()
    wait_until(lambda: "Worker 1 ended (signal 9)" in parent.read_log(), "the parent logs the child's exit")
    status, reasons = parent.get("/readyz")
    assert (status, parent.get("/healthz")[0]) == (503, 200) and "worker 1: " in reasons
    assert parent.get_metric("streamdq_records_total") == 1000
    traffic.send(1000)
    wait_until_partitions_assigned(parent)
    traffic.verify_outputs()
    wait_until(lambda: parent.get_metric("streamdq_records_total") == 2000, "the new child continues the counters")

    gate.rules_path.write_text("fields: {price: {min: 10}}")
    wait_until(lambda: "has new rules" in parent.read_log(), "the parent reloads the rules")
    [fingerprint] = re.findall(r"has new rules: (\w+)", parent.read_log())
    gate.rules_path.unlink()
    wait_until(lambda: parent.get_metric("streamdq_rules_info", fingerprint=fingerprint) == 2, "both use the rules")
    clean_count = len(gate.read_clean())
    gate.process_records([Record({"id": -1 - partition, "price": 1}, partition=partition) for partition in (0, 1)])
    assert len(gate.read_clean()) == clean_count

    final_children = get_child_processes(parent)
    assert parent.stop() == 0
    assert all(map(has_exited, final_children))
    assert environment.broker.get_member_count(gate.group) == 0


def test_a_backlog_adds_a_process_until_it_ends_and_every_record_is_counted_once(environment):
    gate = environment.create_gate(RULES, partition_count=2)
    traffic = TrafficGenerator(gate, 2)
    parent, scale_down_path = start_scaling_worker(environment, gate)
    idle_series = list_series(parent.wait_until_ready())
    assert not psutil.Process(parent.pid).children()
    gate.topology_path.write_text("gate: an edit that applies only after a restart")
    gate.rules_path.write_text("fields: {price: {min: invalid}}")

    def is_every_record_counted():
        names = "streamdq_records_total", "streamdq_gate_latency_seconds_count"
        return {parent.get_metric(name) for name in names} == {len(traffic.sent_records)}

    send_until_scaled_up(environment, gate, traffic)
    [child] = get_child_processes(parent)  # 2 partitions cannot use the other 6 cores
    assert sys.platform != "linux" or Path(f"/proc/{child.pid}/oom_score_adj").read_text() == "1000\n"
    traffic.send(1000)
    wait_until(is_every_record_counted, "the metrics include the child's records")
    assert list_series(parent) == idle_series
    assert environment.broker.get_member_count(f"{gate.group}:monitors") == 1

    scale_down_path.touch()
    wait_until(lambda: traffic.send(5) or has_exited(child), "the child stops while records arrive")
    traffic.verify_outputs()
    wait_until(is_every_record_counted, "the metrics keep the child's records")
    assert parent.wait_until_ready().stop() == 0
    assert all("keeps its rules" in line for line in parent.read_log().splitlines() if "ERROR" in line)


def test_a_backlog_at_startup_is_delivered_once_when_the_child_and_then_the_parent_are_killed(environment):
    gate = environment.create_gate(RULES, partition_count=2)
    traffic = TrafficGenerator(gate, 2)
    traffic.send(3000)
    parent, _ = start_scaling_worker(environment, gate)
    send_until_scaled_up(environment, gate, traffic)
    traffic.send(3000)
    record_count = parent.get_metric("streamdq_records_total")
    [killed_child] = get_child_processes(parent)
    killed_child.kill()
    wait_until(lambda: parent.read_log().count("Worker 1 is process") == 2, "the child is restarted")
    assert parent.get_metric("streamdq_records_total") >= record_count

    [orphan] = get_child_processes(parent)
    traffic.send(1000)
    parent.kill_process()
    environment.start_worker(gate)
    wait_until(lambda: has_exited(orphan), "the child does not outlive its parent")
    traffic.verify_outputs()


def test_a_startup_error_is_logged_once_and_stops_all_processes(environment):
    gate = environment.create_gate(RULES)
    environment.broker.create_topic(gate.clean, 1, {"message.timestamp.type": "LogAppendTime"})
    parent = environment.start_worker(gate, program=TWO_WORKER_PROGRAM)
    assert parent.wait_for_exit() == 2
    log_lines = parent.read_log().splitlines()
    assert [line for line in log_lines if "CreateTime" in line] == [log_lines[-1]]
