import json

from streamdq.core.batch import Batch
from streamdq.core.quarantine import build_quarantine_records, estimate_record_bytes

KEY, VALUE = b"\x83\xff", b"x" * 5000
ORIGINAL_HEADERS = [("t", b"1"), ("t", b"\xc3\x28"), ("n", None), ("streamdq.origin", b"forged")]
VIOLATIONS = [{"rule": "a.min", "message": "m" * 300}, {"rule": "b.max", "message": "m" * 300}]


def build_quarantine_record(max_record_bytes):
    def is_within_limit(*record):
        return estimate_record_bytes(*record) <= max_record_bytes

    batch = Batch([VALUE], "ads", [5], [17], [1234], [KEY], [ORIGINAL_HEADERS])
    columns = build_quarantine_records(batch, {0: VIOLATIONS}, "gate", "abc", is_within_limit, max_record_bytes)
    key, value, headers = (column[0] for column in columns)
    assert is_within_limit(key, value, headers)
    return key, value, headers


def test_a_quarantined_record_is_unchanged_with_gate_headers_appended():
    key, value, headers = build_quarantine_record(max_record_bytes=100_000)
    assert (key, value, headers[: len(ORIGINAL_HEADERS)]) == (KEY, VALUE, ORIGINAL_HEADERS)
    gate_headers = dict(headers[len(ORIGINAL_HEADERS) :])
    assert json.loads(gate_headers.pop("streamdq.violations")) == VIOLATIONS
    assert gate_headers == {
        "streamdq.version": b"1",
        "streamdq.gate": b"gate",
        "streamdq.origin": b"ads:17:5",
        "streamdq.timestamp": b"1234",
        "streamdq.rules": b"abc",
    }


def test_messages_are_truncated_before_the_value_is_dropped():
    _, value, headers = build_quarantine_record(max_record_bytes=len(VALUE) + 500)
    assert value == VALUE
    assert [violation["rule"] for violation in json.loads(dict(headers)["streamdq.violations"])] == ["a.min", "b.max"]


def test_a_record_too_large_for_gate_headers_becomes_a_stub_with_its_origin():
    key, value, headers = build_quarantine_record(max_record_bytes=len(VALUE) + 50)
    assert (key, value, dict(headers)["streamdq.origin"]) == (KEY, None, b"ads:17:5")
    assert "streamdq.stub" in dict(headers)
