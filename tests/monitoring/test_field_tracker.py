"""The unmatched fields of a running gate, from the workers' reports to the leader's list and log."""

import msgspec
import pytest

from streamdq.core.units import HOUR_MS, MINUTE_MS
from streamdq.gate.field_reporter import FieldReporter
from streamdq.monitoring.field_tracker import FieldState, FieldTracker
from tests.core.helpers import NOW_MS, build_batch, build_engine

ENGINE = build_engine("fields: {price: {min: 0}}")


@pytest.fixture
def tracker():
    return FieldTracker("sales", ENGINE.rules, FieldState())


def add_records(tracker, records, elapsed_ms=0, engine=ENGINE):
    """Return the path, record count and suggestion of each unmatched field."""
    report = FieldReporter(engine).build_report(engine.evaluate_batch(build_batch(records)))
    tracker.add_report(report, NOW_MS + elapsed_ms)
    return [(entry.path, entry.record_count, entry.suggestion) for entry in tracker.list_fields()]


def test_a_field_is_unmatched_until_a_record_has_it(tracker):
    assert add_records(tracker, [{"prise": 1}, None, b"broken"]) == [("price", 1, "prise")]
    assert add_records(tracker, [{}]) == [("price", 2, "prise")]
    assert add_records(tracker, [{}, {"price": 1}]) == []


def test_a_field_that_a_producer_renames_is_unmatched_after_ten_minutes_and_100_records(tracker):
    add_records(tracker, [{"price": 1}])
    assert add_records(tracker, [{"Price": 1}] * 100) == []
    assert add_records(tracker, [{"Price": 1}], 10 * MINUTE_MS) == [("price", 101, "Price")]
    add_records(tracker, [{"price": 1}], HOUR_MS)
    add_records(tracker, [{}], HOUR_MS)
    assert add_records(tracker, [{}], 2 * HOUR_MS) == []


def test_the_field_of_a_case_is_unmatched_only_in_the_records_of_that_case():
    engine = build_engine("variants: {by: type, cases: {sale: {fields: {price: {min: 0}}}, view: {}}}")
    tracker = FieldTracker("sales", engine.rules, FieldState())
    assert add_records(tracker, [{"type": "view"}], engine=engine) == []
    records = [{"type": "view", "price": 1}, {"type": "sale", "prise": 1}]
    assert add_records(tracker, records, engine=engine) == [("price", 1, "prise")]
    assert add_records(tracker, [{"type": "view"}], engine=engine) == [("price", 1, "prise")]
    assert add_records(tracker, [{"type": "sale", "price": 1}], engine=engine) == []


def test_the_state_survives_a_leader_change_but_not_new_rules():
    add_records(FieldTracker("sales", ENGINE.rules, state := FieldState()), [{}])
    state = msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=FieldState)
    assert add_records(FieldTracker("sales", ENGINE.rules, state), [{}]) == [("price", 2, None)]
    new_engine = build_engine("fields: {total: {min: 0}}")
    tracker = FieldTracker("sales", new_engine.rules, state)
    assert add_records(tracker, [{}]) == []  # from a worker that still has the old rules
    assert add_records(tracker, [{}], engine=new_engine) == [("total", 1, None)]


def test_a_field_is_logged_once_an_hour_and_only_with_evidence(tracker, caplog):
    add_records(tracker, [{}])
    tracker.log_fields(NOW_MS)
    add_records(tracker, [{"prise": 1}])
    for elapsed_ms in (0, HOUR_MS - 1, HOUR_MS):
        tracker.log_fields(NOW_MS + elapsed_ms)
    message = "sales has unmatched fields: the field 'price' has no value in 2 records; did you mean 'prise'?"
    assert caplog.messages == [message] * 2
