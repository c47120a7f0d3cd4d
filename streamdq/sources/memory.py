"""Records passed as Python objects, and their evaluation in the calling process."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec

from streamdq.core.batch import Batch, Headers
from streamdq.core.decimals import mark_number, unquote_numbers
from streamdq.core.engine import Engine
from streamdq.core.fieldtypes import DecimalType
from streamdq.core.formats.base import PathSteps
from streamdq.core.memory_claims import MemoryClaims
from streamdq.core.paths import LIST_WILDCARD
from streamdq.core.ruleset import RuleSet
from streamdq.core.timestamps import encode_datetime
from streamdq.core.verdicts import Verdict
from streamdq.formats.json.codec import JsonFormat

type Value = Mapping[str, Any] | bytes | str | None


@dataclass(frozen=True)
class Record:
    """A value with its Kafka metadata, for rules on `$key`, `$headers` or delay. Text is encoded as UTF-8."""

    value: Value
    key: bytes | str | None = None
    headers: Mapping[str, bytes | str | None] | Sequence[tuple[str, bytes | str | None]] | None = None
    timestamp_ms: int | None = None


class Judge:
    """Computes the gate's verdicts in memory. For uniqueness rules, it stores the ids from all calls."""

    def __init__(self, rules: RuleSet) -> None:
        self._engine, self._claims, self._next_offset = Engine(rules, JsonFormat()), MemoryClaims(), 0
        self._number_paths = _find_unquoted_decimal_paths(rules)

    def judge(self, records: Iterable[Record | Value]) -> list[Verdict]:
        """Evaluate mappings, JSON text or `Record`s. One call with many records is much faster than one call each."""
        if isinstance(records, Mapping | str | bytes):  # iterable too, so each key or character would be evaluated
            raise TypeError("judge takes a list of records; for one, call judge([record])")
        batch = build_batch(list(records), self._next_offset, self._number_paths)
        results = []
        for verdicts in self._engine.evaluate_batches(self._engine.split_batches([batch])):
            self._engine.deduplicate_batch(verdicts, self._claims.claim_ids)
            results += verdicts.to_list()
        self._next_offset += len(batch)
        return results


def build_batch(records: list[Record | Value], first_offset: int, number_paths: Collection[PathSteps] = ()) -> Batch:
    """A Decimal in a mapping becomes a JSON number at `number_paths`, and text elsewhere."""
    values = [_as_json(record.value if isinstance(record, Record) else record, number_paths) for record in records]
    batch = Batch(values, offsets=range(first_offset, first_offset + len(values)))
    if any(isinstance(record, Record) for record in records):
        wrapped = [record if isinstance(record, Record) else Record(record) for record in records]
        batch.keys = [_encode_text(record.key, "key") for record in wrapped]
        batch.headers = list(map(_encode_headers, wrapped))
        timestamps_ms = [record.timestamp_ms for record in wrapped if record.timestamp_ms is not None]
        if 0 < len(timestamps_ms) < len(wrapped):
            raise ValueError("timestamp_ms must be set on every record of a call, or on none")
        batch.timestamps = timestamps_ms or None
    return batch


def _encode_headers(record: Record) -> Headers:
    pairs = record.headers.items() if isinstance(record.headers, Mapping) else record.headers or ()
    headers: Headers = []
    for name, value in pairs:
        if not isinstance(name, str):
            raise TypeError(f"a header name must be str, not {type(name).__name__}")
        headers.append((name, _encode_text(value, "header value")))
    return headers


def _encode_text(value: object, parameter_name: str) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise TypeError(f"a {parameter_name} must be bytes, str or None, not {type(value).__name__}")


_to_builtins = partial(msgspec.to_builtins, enc_hook=encode_datetime)
_encode_json = json.JSONEncoder(separators=(",", ":"), default=_to_builtins).encode


def _as_json(value: Value, number_paths: Collection[PathSteps]) -> bytes | None:
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    document = dict(value) if isinstance(value, Mapping) else value
    for steps in number_paths:
        document = _mark_decimals(document, steps)
    text = _encode_json(document)
    return (unquote_numbers(text) if number_paths else text).encode(errors="surrogatepass")


def _find_unquoted_decimal_paths(rules: RuleSet) -> set[PathSteps]:
    columns = [column for rule in rules.rules for column in rule.columns if not column.path.is_envelope]
    paths = {column.path for column in columns if isinstance(column.type, DecimalType) and not column.type.quoted}
    return {path.steps for path in paths} | {(path.flat_name,) for path in paths if path.flat_name}


def _mark_decimals(value: Any, steps: PathSteps) -> Any:
    """Return a copy of `value` in which `mark_number` has replaced each Decimal at `steps`."""
    if not steps:
        return mark_number(value) if isinstance(value, Decimal) else value
    if steps[0] is LIST_WILDCARD and isinstance(value, list | tuple):
        return [_mark_decimals(element, steps[1:]) for element in value]
    if isinstance(value, dict) and steps[0] in value:
        return {**value, steps[0]: _mark_decimals(value[steps[0]], steps[1:])}
    return value
