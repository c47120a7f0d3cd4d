"""A simple reference implementation that evaluates one record at a time and shares no code with the engine.

To test a format, encode the result of `generate_documents`, evaluate `RULES` on it without Kafka timestamps, and
compare the failures with `compute_expected_failures`.
"""

import ipaddress
import math
import random
import re
from datetime import UTC, datetime, timedelta

RULES = {
    "event_time": "at",
    "fields": {
        "id": {"type": "string", "required": True, "unique_within": "10s"},
        "at": {"type": "timestamp", "unit": "ms", "required": True},
        "day": {"type": "timestamp", "min": "2026-01-01"},
        "count": {"type": "integer", "min": 0, "max": 2**70},
        "parts": {"type": "integer", "one_of": [0, 1, 2, 2**64]},
        "price": {"type": "number", "min": 0, "max": 100},
        "floor": {"type": "number"},
        "paid": {"type": "boolean", "one_of": [True], "on_fail": "warn"},
        "code": {"type": "string", "min_length": 2, "max_length": 3, "pattern": "^[A-Z]+$", "one_of": ["EU", "USD"]},
        "device.ip": {"type": "string", "format": "ipv4"},
        "items": {"type": "list", "max_length": 2},
        "items[].size": {"type": "integer", "required": True, "min": 1},
    },
    "checks": {
        "covers_floor": {"sql": "price >= floor"},
        "count_per_part": {"sql": "count / parts < 4"},
        "paid_has_price": {"field": "price", "required": True, "when": "paid"},
    },
}
_UNIQUENESS_WINDOW = timedelta(seconds=10)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TYPE_MISMATCH = object()

_TYPICAL_VALUES = {
    "day": ["2026-01-01", "2026-03-01T10:00:00Z", "2026-01-01T00:30:00+01:00"],
    "count": [0, 3, 3.0, 7, 2**70, 2**70 + 1],
    "parts": [0, 1, 2, 2, 2**64],
    "price": [0, 1.5, 100, 100.5],
    "floor": [0, 0, 1.5, 2],
    "paid": [True, True, False],
    "code": ["EU", "USD", "USD", "GBP", "É"],
    "device": [{"ip": "10.0.0.1"}, {"ip": "10.0.0.256"}, {"ip": 1}, {}],
    "items": [[], [{"size": 1}], [{"size": 2}, {"size": 0}], [{"size": 1}] * 3, [{}], [None], [5], [{"size": "1"}]],
}
_EDGE_CASE_VALUES = [None, True, -1, 1.5, 1e300, 10**40, "", "12", "USD\n", [], [1], {}, {"ip": None}]


def generate_documents(seed, document_count):
    rng = random.Random(seed)
    documents = []
    for index in range(document_count):
        document = {"id": f"id-{rng.randrange(8)}", "at": 1_767_225_600_000 + 1000 * (index + rng.randrange(15))}
        document |= {name: rng.choice(values) for name, values in _TYPICAL_VALUES.items() if rng.random() < 0.4}
        for name in ("id", "at", *_TYPICAL_VALUES):
            if rng.random() < 0.03:
                document[name] = rng.choice(_EDGE_CASE_VALUES)
        documents.append(document)
    return documents


def compute_expected_failures(documents):
    """The rules that each document fails."""
    owners, verdicts = [], []
    for document in documents:
        failed_rules = _find_failed_rules(document)
        record_id, event_time = _get_single_value(document, "id"), _get_single_value(document, "at")
        if record_id is not None:
            if any(
                record_id == owner_id
                and (event_time is None or abs(event_time - owner_event_time) < _UNIQUENESS_WINDOW)
                for owner_id, owner_event_time in owners
            ):
                failed_rules.add("id.unique_within")
            elif not any(_is_blocking(rule) for rule in failed_rules):
                owners.append((record_id, event_time))
        verdicts.append(failed_rules)
    return verdicts


def _is_blocking(rule):
    return RULES["fields"].get(rule.rpartition(".")[0], {}).get("on_fail") != "warn"


def _find_failed_rules(document):
    failed_rules = set()
    for path, spec in RULES["fields"].items():
        for value in _extract_values(document, path):
            if value is None or value is _TYPE_MISMATCH:
                failed_keywords = ["type"] if value is _TYPE_MISMATCH else ["required"] if spec.get("required") else []
            else:
                failed_keywords = [
                    key
                    for key, predicate in _KEYWORD_PREDICATES.items()
                    if key in spec and not predicate(value, spec[key])
                ]
            failed_rules |= {f"{path}.{keyword}" for keyword in failed_keywords}
    price, floor, count, parts = (_get_single_value(document, name) for name in ("price", "floor", "count", "parts"))
    if None not in (price, floor) and price < floor:
        failed_rules.add("covers_floor")
    if None not in (count, parts) and (parts == 0 or count / parts >= 4):
        failed_rules.add("count_per_part")
    if _get_single_value(document, "paid") and document.get("price") is None:
        failed_rules.add("paid_has_price")
    return failed_rules


def _get_single_value(document, path):
    (value,) = _extract_values(document, path)
    return None if value is _TYPE_MISMATCH else value


def _extract_values(document, path):
    nodes = [document]
    for segment in path.replace("[]", ".[]").split("."):
        nodes = [child for parent in nodes for child in _get_children(parent, segment)]
    return [value if value is None else _coerce_value(value, RULES["fields"][path]) for value in nodes]


def _get_children(parent, segment):
    if segment == "[]":
        return parent if isinstance(parent, list) else [] if parent is None else [_TYPE_MISMATCH]
    return [parent.get(segment) if isinstance(parent, dict) else None if parent is None else _TYPE_MISMATCH]


def _coerce_value(value, spec):
    is_number = type(value) in (int, float) and math.isfinite(value)
    try:
        match spec["type"]:
            case "integer" if is_number and value == int(value) and abs(value) < 10**38:
                return int(value)
            case "number" if is_number:
                return float(value)
            case "timestamp" if "unit" in spec and is_number:
                return _EPOCH + timedelta(milliseconds=value)
            case "timestamp" if "unit" not in spec and isinstance(value, str):
                return _parse_datetime(value)
            case type_name if type(value) is {"string": str, "boolean": bool, "list": list}.get(type_name):
                return value
    except ValueError, OverflowError:
        pass
    return _TYPE_MISMATCH


def _parse_datetime(text):
    parsed_datetime = datetime.fromisoformat(text)
    return parsed_datetime if parsed_datetime.tzinfo else parsed_datetime.replace(tzinfo=UTC)


def _is_ipv4(text):
    try:
        ipaddress.IPv4Address(text)
    except ValueError:
        return False
    return True


_KEYWORD_PREDICATES = {
    "min": lambda value, bound: value >= (_parse_datetime(bound) if isinstance(bound, str) else bound),
    "max": lambda value, bound: value <= bound,
    "min_length": lambda value, bound: len(value) >= bound,
    "max_length": lambda value, bound: len(value) <= bound,
    "one_of": lambda value, allowed: value in allowed,
    "pattern": lambda value, pattern: re.search(pattern.replace("$", r"\Z"), value),
    "format": lambda value, _: _is_ipv4(value),
}
