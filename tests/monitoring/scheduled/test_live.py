"""Scheduled checks on real workers."""

import json
import signal
from functools import partial

import psutil
import pytest

from streamdq.core.errors import StreamdqError
from tests.harness import wait_until
from tests.monitoring.scheduled.support import run_cli, wait_until_status_published, write_json_lines, write_topology
from tests.services.webhook import run_webhook

# A rule that writes the process ID of its run to the file `pid`, and blocks while the file `block` exists.
BLOCKING_CHECK_SOURCE = """
import os, pathlib, time
def block_run(record):
    print("unrelated output")
    directory = pathlib.Path(__file__).parent
    (directory / "pid").write_text(str(os.getppid()))
    while (directory / "block").exists():
        time.sleep(0.05)
    return True
"""


class SchedulerFixture:
    """Two workers of a topology that has only scheduled checks."""

    def __init__(self, environment, webhook, **checks):
        self.environment = environment
        self.directory = environment.directory
        self.webhook = webhook
        self.name = environment.broker.generate_unique_name()
        topology_settings = {"notify": [environment.create_sink("webhook", url=webhook.url)]}
        self.topology_path = write_topology(self.directory, self.name, topology_settings, **checks)
        (self.directory / "blocking.py").write_text(BLOCKING_CHECK_SOURCE)
        (self.directory / "blocking.yaml").write_text(
            "checks: {blocking: {python: {function: 'blocking.py:block_run', timeout: 1h}}}"
        )
        (self.directory / "block").touch()
        write_json_lines(self.directory / "one.jsonl", [{"price": 1}])
        (self.directory / "openlineage.py").write_text("raise ImportError('slow import; only lineage may load it')")
        self.workers = [environment.start_worker(self, PYTHONPATH=str(self.directory)) for _ in range(2)]
        group_id = f"streamdq.{self.name}:observe:monitors"
        wait_until(lambda: environment.broker.get_member_count(group_id) == 2, f"{group_id} has 2 members")
        wait_until_status_published(self.name, environment.broker.address)

    def run_command(self, command):
        return run_cli(command, self.environment.broker.address)

    def wait_for_leader(self):
        def find_leaders():
            running_workers = (worker for worker in self.workers if worker.is_running())
            return [worker for worker in running_workers if worker.get_metric("streamdq_assigned_partitions", self)]

        [leader] = wait_until(find_leaders, "a worker is the leader")
        return leader

    def trigger_check(self, check):
        status, output = self.run_command(f"trigger {self.name} {check} --wait 60s --json")
        return status, json.loads(output)

    def get_runs(self, check):
        return json.loads(self.run_command(f"runs {self.topology_path} {check} --json")[1])["runs"]

    def get_incidents(self, monitor):
        incidents = json.loads(self.run_command(f"incidents {self.topology_path} --json")[1])["incidents"]
        return [incident for incident in incidents if incident["monitor"] == monitor]

    def wait_for_alerts(self, check, min_count=0):
        def find_alerts():
            return [
                (alert["monitor"], alert["status"])
                for alert in self.webhook.accepted_payloads
                if alert["gate"] == self.name and alert["monitor"].startswith(f"{check}.")
            ]

        wait_until(lambda: len(find_alerts()) >= min_count, f"{check} has sent {min_count} alerts")
        return find_alerts()


@pytest.fixture(scope="module")
def scheduler(module_environment):
    with run_webhook() as webhook:
        yield SchedulerFixture(
            module_environment,
            webhook,
            periodic={"source": "missing.jsonl", "cron": "* * * * * */5"},
            sales={"source": "sales.jsonl", "rules": "rules.yaml"},
            slow={"source": "one.jsonl", "rules": "blocking.yaml", "timeout": "1s"},
            blocking={"source": "one.jsonl", "rules": "blocking.yaml"},
        )


def test_results_become_incidents_alerts_and_metrics(scheduler):
    assert scheduler.trigger_check("sales")[0] == 1
    assert scheduler.wait_for_alerts("sales", 1) == [("sales.arrived", "firing")]
    worker = scheduler.wait_for_leader()
    assert worker.get_metric("streamdq_monitor_firing", scheduler, monitor="sales.arrived", kind="no_data") == 1

    write_json_lines(scheduler.directory / "sales.jsonl", [{"price": 1}, {"price": -1}])
    status, report = scheduler.trigger_check("sales")
    assert (status, list(report["problems"])) == (1, ["sales.rejects"])
    assert scheduler.wait_for_alerts("sales", 3)[1:] == [("sales.arrived", "resolved"), ("sales.rejects", "firing")]
    [incident] = scheduler.get_incidents("sales.arrived")
    assert incident["closed_at"] and incident["check"] == "sales"
    get_sales_metric = partial(worker.get_metric, gate=scheduler, check="sales")
    wait_until(lambda: get_sales_metric("streamdq_scheduled_runs_total") == 2, "2 runs are counted")
    assert get_sales_metric("streamdq_scheduled_records") == 2
    assert get_sales_metric("streamdq_scheduled_rule_failures", rule="price.min") == 1


def test_a_hung_run_times_out_and_its_alert_is_sent_after_the_silence_ends(scheduler):
    scheduler.run_command(f"silence {scheduler.name} slow.ran --for 1h --reason maintenance")
    with pytest.raises(StreamdqError, match="could not run: it took longer than its timeout of 1s"):
        scheduler.trigger_check("slow")
    assert scheduler.get_incidents("slow.ran") and scheduler.wait_for_alerts("slow") == []
    scheduler.run_command(f"silence {scheduler.name} slow.ran --for 0s --reason done")
    assert scheduler.wait_for_alerts("slow", 1) == [("slow.ran", "firing")]  # no data monitor fires


def test_an_unknown_check_is_rejected(scheduler):
    with pytest.raises(StreamdqError, match="no scheduled check 'sale'; did you mean 'sales'"):
        scheduler.trigger_check("sale")


def test_each_scheduled_run_executes_once_and_alerts_once_across_leader_failover(scheduler):
    (pid_path := scheduler.directory / "pid").unlink(missing_ok=True)
    scheduler.run_command(f"trigger {scheduler.name} blocking")
    child_pid = wait_until(lambda: pid_path.exists() and pid_path.read_text(), "a process is running the check")
    child = psutil.Process(int(child_pid))
    leader = scheduler.wait_for_leader()
    assert child.nice() > psutil.Process(leader.pid).nice()
    scheduler.wait_for_alerts("periodic", 1)
    # The second run's commit also records the alert's delivery, so the next leader does not repeat it.
    wait_until(lambda: len(scheduler.get_runs("periodic")) > 1, "a second run is committed")

    leader.send_signal(signal.SIGKILL)
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, "the child has exited")
    (scheduler.directory / "block").unlink()
    initial_run_count = len(scheduler.get_runs("periodic"))
    wait_until(
        lambda: scheduler.get_runs("blocking") and len(scheduler.get_runs("periodic")) > initial_run_count,
        "the new leader has run both checks",
    )

    assert [check_run["result"] for check_run in scheduler.get_runs("blocking")] == ["passed"]
    times = [check_run["at"] for check_run in scheduler.get_runs("periodic")]
    assert times == sorted(set(times)) and all(time.endswith(("0Z", "5Z")) for time in times)
    assert scheduler.wait_for_alerts("periodic") == [("periodic.arrived", "firing")]
    assert len(scheduler.get_incidents("periodic.arrived")) == 1
