"""Rule messages, masked documents and profiles share one definition of a sensitive path."""

import pathlib

import pytest

from streamdq import Judge, StreamdqError
from streamdq.analysis.profile import Profiler
from streamdq.api import _InMemorySource
from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.masking import MAX_SEARCHED_BYTES, RecordMasker
from streamdq.core.paths import Path
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.table import REDACTED
from streamdq.formats.json.codec import JsonFormat

SECRET = "s3cret"


def build_document(path, value):
    for step in reversed(Path.from_text(path).steps):
        value = [value] if step is None else {step: value}
    return value


@pytest.mark.parametrize(
    ("sensitive_path", "path", "is_hidden"),
    [
        ("email", "email", True),
        ("email", "E-Mail", True),
        ("email", "Email.domain", True),
        ("email", '"Email.domain"', True),
        ("email", "email[]", True),
        ("device.ip", '"device.ip"', True),
        ("device.ip", "Device_IP", True),
        ("device.ip", "device/ip", True),
        ("device.ip", "DEVICE", True),
        ("device_ip", "device.ip", True),
        ("items[].card", '"items.0.card"', True),
        ("items[].card", "items_12_card", True),
        ("items[].card", '"items[0].card"', True),
        ("address_1", "address1", True),
        ("line_1[].card", "line1_0.card", True),
        ("2024", "2024", True),
        ("email", "payload.email", True),
        ("device.ip", "device.Device.ip", True),
        ("user", "user_name", True),
        ("user", "userName", True),
        ("items[].card", '"items[0][card]"', True),
        ("items[].card", "items0Card", True),
        ("items[].card", "items.gift.note", True),
        ("items[].card", "items[].sku", False),
        ("items[].card", '"items.0.sku"', False),
        ("user", "username", False),
        ("user.id", "campaign.id", False),
        ("device.ip", "device.os", False),
        ("device.ip", "dev", False),
        ("device_ip", "device", False),
        ("address1", "address2", False),
        ("2024", "2025", False),
        ("$key", "key", False),
    ],
)
def test_every_output_hides_the_same_paths(sensitive_path, path, is_hidden):
    rule_file = {"fields": {sensitive_path: {"sensitive": True}}, "checks": {"short": {"field": path, "max_length": 1}}}
    rules = compile_rules(rule_file, pathlib.Path())
    document = build_document(path, SECRET)

    (violation,) = Judge(rules).judge([document])[0].violations
    assert (SECRET not in violation["message"]) == is_hidden
    assert (SECRET not in str(rules.masked_paths.mask_document(document))) == is_hidden
    assert RecordMasker(rules.masked_paths, [document]).redact_text(SECRET) == (REDACTED if is_hidden else SECRET)
    profile = Profiler(_InMemorySource([document] * 20), rules.masked_paths).read_source("records", None, None)
    assert (SECRET not in str(profile.as_json())) == is_hidden


def test_an_ancestor_overlaps_but_is_not_contained():
    sensitive_paths = SensitivePaths([Path.from_text("device.ip")])
    assert sensitive_paths.is_overlapping(Path.from_text("device"))
    assert not sensitive_paths.contains_path(Path.from_text("device"))


def test_member_names_of_a_sensitive_object_are_hidden():
    sensitive_paths = SensitivePaths([Path.from_text("user.cards")])
    document = {"User": {"Cards": {"4111": True}, "age": 30}}
    assert sensitive_paths.mask_document(document) == {"User": {"Cards": REDACTED, "age": 30}}
    assert sensitive_paths.count_visible_steps(("User", "Cards", "4111")) == 2


def test_a_flattened_path_between_two_sensitive_paths_is_contained():
    sensitive_paths = SensitivePaths([Path.from_text("user.card.number"), Path.from_text("user")])
    assert sensitive_paths.contains_path(Path.from_text("user_card.expiry"))


def test_a_header_name_matches_in_any_case():
    sensitive_paths = SensitivePaths([Path.from_text("$headers.api-token")])
    assert sensitive_paths.contains_path(Path.from_text("$headers.API_Token"))
    assert not sensitive_paths.is_overlapping(Path.from_text("$headers.token"))


def test_a_monitor_is_rejected_only_for_a_field_that_is_marked_sensitive():
    def compile_monitor(group_field):
        monitor = {"measure": "count", "by": group_field, "window": "1m", "max": 5}
        fields = {"line_1": {"type": "string", "sensitive": True}, "line_2": {"type": "string"}}
        fields |= {"ssn": {"sensitive": True}, "cards[].pan": {"sensitive": True}}
        return compile_rules({"fields": fields, "monitors": {"rows": monitor}}, pathlib.Path())

    assert compile_monitor("line_2").monitors
    with pytest.raises(StreamdqError, match="line_1 is sensitive"):
        compile_monitor("line_1")
    for path_text in ("S_S_N", "Ssn.area", '"cards.0.pan"'):
        with pytest.raises(StreamdqError, match="is sensitive, and groups are named in alerts"):
            compile_monitor(path_text)


def test_messages_hide_the_values_of_an_oversized_record_without_searching_it(tmp_path, monkeypatch):
    (tmp_path / "schema.json").write_text('{"properties": {"currency": {"maxLength": 3}}}')
    settings = {
        "fields": {"ssn": {"sensitive": True}, "currency": {"type": "string", "one_of": ["USD"]}},
        "checks": {"shape": {"json_schema": "schema.json"}},
    }
    engine = Engine(compile_rules(settings, tmp_path), JsonFormat())

    def collect_messages(padding_length):
        verdicts = engine.evaluate_batch(Batch([b'{"currency":"euros","note":"%s"}' % (b"x" * padding_length)]))
        return [violation["message"] for violation in verdicts.collect_violations(verdicts.decoded)[0]]

    assert ["euros" in message for message in collect_messages(1000)] == [True, True]
    monkeypatch.delattr(SensitivePaths, "find_sensitive_values")
    assert [REDACTED in message for message in collect_messages(MAX_SEARCHED_BYTES)] == [True, True]
