"""Reloading of rule files. All tests share one worker, which is never restarted."""

import json

import pytest

from tests.gate.traffic import RULES, TrafficGenerator
from tests.harness import Record, wait_until

LENIENT_RULES, STRICT_RULES = "fields: {price: {min: 0}}", "fields: {price: {min: 10}}"
FILE_REFERENCING_RULES = "fields: {shop: {in_file: shops.txt}}\nchecks: {custom: {python: 'custom_check.py:check'}}"
CHECK_TEMPLATE = "def check(record):\n    return record['price'] > {}\n"
MONITORED_RULES = LENIENT_RULES + "\nmonitors: {NAME: {measure: count, window: 1s, max: 1000}}"


@pytest.fixture(scope="module")
def gates(module_environment):
    directory = module_environment.directory
    gates = {name: module_environment.create_gate(LENIENT_RULES) for name in ("edited", "invalid", "topology_edited")}
    gates["under_load"] = module_environment.create_gate(RULES, partition_count=2)
    gates["monitored"] = module_environment.create_gate(MONITORED_RULES.replace("NAME", "before"))
    gates["file_referencing"] = module_environment.create_gate(FILE_REFERENCING_RULES)
    (directory / "shops.txt").write_text("a\n")
    (directory / "custom_check.py").write_text(CHECK_TEMPLATE.format(0))
    gates["mounted"] = module_environment.create_gate("")
    swap_config_map(directory / "mount", "..1", LENIENT_RULES)
    gates["mounted"].rules_path.unlink()
    gates["mounted"].rules_path.symlink_to("mount/..data/rules.yaml")
    return gates


@pytest.fixture(scope="module")
def worker(module_environment, gates):
    return module_environment.start_worker(*gates.values()).wait_until_ready()


def swap_config_map(mount, version, rules):
    """Update a ConfigMap as the kubelet does: replace the `..data` symlink, not the file's symlink through it."""
    (mount / version).mkdir(parents=True)
    (mount / version / "rules.yaml").write_text(rules)
    (mount / "..data_tmp").symlink_to(version)
    (mount / "..data_tmp").replace(mount / "..data")


def get_rules_fingerprint(worker, gate):
    prefix, lines = "streamdq_rules_info{", worker.get("/metrics")[1].splitlines()
    fingerprints = [line.split('"')[1] for line in lines if line.startswith(prefix) and f'"{gate.name}"' in line]
    assert len(fingerprints) <= 1
    return fingerprints[0] if fingerprints else None


def apply_edit(worker, gate, edit, on_poll=lambda: None):
    """Call `edit`, wait until the worker has loaded the new rules, and return their fingerprint."""
    old_fingerprint = get_rules_fingerprint(worker, gate)
    edit()
    wait_until(
        lambda: on_poll() or get_rules_fingerprint(worker, gate) not in (old_fingerprint, None),
        "the rules fingerprint changes",
    )
    return get_rules_fingerprint(worker, gate)


def test_reloaded_rules_apply_to_later_records_and_set_the_fingerprint_header(worker, gates):
    gate = gates["edited"]
    gate.process_records([Record({"price": 5})])
    new_fingerprint = apply_edit(worker, gate, lambda: gate.rules_path.write_text(STRICT_RULES))
    gate.process_records([Record({"price": 5})])
    [quarantined_record] = gate.read_quarantine()
    assert len(gate.read_clean()) == 1
    assert quarantined_record.rules == ["price.min"]
    assert quarantined_record.get_header("streamdq.rules") == new_fingerprint.encode()
    assert f"{gate.name} has new rules: {new_fingerprint}" in worker.read_log()


def test_an_invalid_edit_keeps_the_old_rules_and_is_reported_until_fixed(worker, gates):
    gate = gates["invalid"]

    def read_last_reload_error():
        return worker.read_log().rpartition(f"{gate.name} keeps its rules")[2]

    for rules, error in [("fields: {price: {mni: 10}}", "did you mean 'min'"), ("", "is empty")]:
        gate.rules_path.write_text(rules)
        wait_until(lambda error=error: error in read_last_reload_error(), f"the worker logs {error!r}")
    gate.process_records([Record({"price": 5}), Record({"price": -1})])
    assert (len(gate.read_clean()), len(gate.read_quarantine())) == (1, 1)
    assert worker.get_metric("streamdq_rules_invalid", gate) == 1
    assert gate.name not in worker.get("/readyz")[1]

    apply_edit(worker, gate, lambda: gate.rules_path.write_text(STRICT_RULES))
    assert worker.get_metric("streamdq_rules_invalid", gate) == 0


def test_a_swapped_config_map_is_reloaded(worker, gates, module_environment):
    gate = gates["mounted"]
    apply_edit(worker, gate, lambda: swap_config_map(module_environment.directory / "mount", "..2", STRICT_RULES))
    gate.process_records([Record({"price": 5})])
    assert [record.rules for record in gate.read_quarantine()] == [["price.min"]]


def test_referenced_files_are_reloaded(worker, gates, module_environment):
    gate, directory = gates["file_referencing"], module_environment.directory
    for name, text in [("shops.txt", "b\n"), ("custom_check.py", CHECK_TEMPLATE.format(9))]:
        apply_edit(worker, gate, lambda name=name, text=text: (directory / name).write_text(text))
        gate.process_records([Record({"shop": "a", "price": 5})])
    assert [record.rules for record in gate.read_quarantine()] == [["shop.in_file"], ["custom", "shop.in_file"]]


def test_exactly_once_delivery_and_claims_persist_through_reloads_under_load(worker, gates):
    gate = gates["under_load"]
    traffic = TrafficGenerator(gate, 2)
    for rules in (RULES + "  note: {type: string}", RULES.replace("1h", "2h")):  # the new window rebuilds the claims
        apply_edit(worker, gate, lambda rules=rules: gate.rules_path.write_text(rules), lambda: traffic.send(100))
    traffic.send(500)
    traffic.verify_outputs()


def test_monitors_are_reloaded_with_the_rules(worker, gates):
    gate = gates["monitored"]

    def is_exported(monitor):
        return worker.get_metric("streamdq_monitor_firing", gate, monitor=monitor) is not None

    wait_until(lambda: is_exported("before"), "the original monitor is exported")
    gate.rules_path.write_text(MONITORED_RULES.replace("NAME", "after"))
    wait_until(lambda: is_exported("after"), "the renamed monitor is exported")
    assert not is_exported("before")


def test_an_edited_topology_reports_that_a_restart_is_needed(worker, gates):
    gate = gates["topology_edited"]
    topology = json.loads(gate.topology_path.read_text())
    gate.topology_path.write_text(json.dumps(topology | {"clean": f"{gate.name}.other"}))
    wait_until(lambda: worker.get_metric("streamdq_restart_needed", gate), "streamdq_restart_needed is set")
    assert f"{gate.topology_path} has changed, which takes effect only after a restart" in worker.read_log()
    gate.process_records([Record({"price": 5})])
    assert len(gate.read_clean()) == 1
