"""Stored identifiers and layouts that must not change when a class or an attribute is renamed."""

from typing import get_args

import pytest

from streamdq.config.scheduled import ScheduledSettings, compile_check
from streamdq.core.fieldtypes import TypeName, create_field_type
from streamdq.core.monitors.baseline import _BaselineState
from streamdq.core.monitors.seasonality import Seasonality
from streamdq.infra.claims.manager import format_claims_spec
from tests.core.helpers import build_engine

RULE_FILE = {
    "event_time": "at",
    "fields": {"at": {"type": "timestamp", "unit": "ms"}, "id": {"type": "string", "unique_within": "1h"}},
    "checks": {"pair": {"fields": ["at", "region"], "unique_within": "1m", "when": "id <> 'test'"}},
    "monitors": {"price": {"measure": "mean", "field": "price", "by": "region", "window": "1m", "max": 1}},
}


def test_field_types_keep_their_stored_names():
    assert {name: create_field_type(name).stored_name for name in (*get_args(TypeName), "any")} == {
        "string": "String()",
        "integer": "Integer()",
        "number": "Number()",
        "decimal": "Decimal(scale=18, quoted=False)",
        "boolean": "Boolean()",
        "timestamp": "Timestamp(unit=None)",
        "list": "List()",
        "object": "Object()",
        "any": "Anything()",
    }
    assert create_field_type("timestamp", "ms").stored_name == "Timestamp(unit='ms')"


def test_monitor_signature_and_rule_set_fingerprint_are_stable():
    rules = build_engine(RULE_FILE).rules
    assert (rules.monitors[0].signature, rules.fingerprint) == ("1d2c7c02ce554b32", "230f68fb7405e6ea")


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ({}, ["ee550fa393bf2344", "1bcae2a21c0398ae", "e62b56371c889470"]),
        ({"last": "1d"}, ["35bd9e863e16456a", "aa357fa305696cd7", "bd31205d79d062b8"]),
    ],
)
def test_scheduled_monitor_signatures_are_stable(tmp_path, period, expected):
    monitors = {"price": {"measure": "mean", "field": "price", "by": "region", "change": {"max": "10%"}}}
    settings = ScheduledSettings.model_validate({"source": "orders.csv", "monitors": monitors} | period)
    check = compile_check("daily", settings, tmp_path, None)
    assert [monitor.signature for monitor in check.rules.monitors] == expected


def test_claims_spec_is_stable():
    assert format_claims_spec(["source-id", "clean-id"], build_engine(RULE_FILE).rules) == (
        "(['source-id', 'clean-id'], [([('id', String())], (3600000, 1.0, None)), "
        "([('at', Timestamp(unit='ms')), ('region', Anything())], (60000, 1.0, \"id <> 'test'\"))])"
    )


@pytest.mark.parametrize("state_class", [_BaselineState, Seasonality])
def test_a_baseline_stores_every_attribute_once(state_class):
    state = state_class(1)
    assert sorted(map(id, state.list_arrays())) == sorted(map(id, vars(state).values()))
