"""A JSON Schema for the whole record."""

import pathlib
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from math import isfinite
from typing import Any
from urllib.parse import unquote, urljoin

import jsonschema_rs
import msgspec
import numpy as np

from streamdq.core.batch import Mask, build_mask
from streamdq.core.errors import ConfigError
from streamdq.core.fieldtypes import AnyType
from streamdq.core.json_depth import check_depth
from streamdq.core.masking import RecordMasker, create_message_masker, truncate_message
from streamdq.core.paths import LIST_WILDCARD, Path
from streamdq.core.rules.base import Condition, Failures, Scope
from streamdq.core.sensitive import SensitivePaths
from streamdq.core.settings import RelativePath
from streamdq.core.table import REDACTED, Column, Table
from streamdq.core.timestamps import encode_datetime

_VALUE_PLACEHOLDER = "\0value\0"  # replaces the value in the validator's messages
_NON_FINITE_MESSAGE = "the record holds NaN or an infinity, which JSON Schema cannot judge"
_MSGPACK_NON_FINITE_PATTERN = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")  # a double with all exponent bits set
_format_value = Column(Path(()), AnyType()).show


class JsonSchema(Condition):
    """A JSON Schema file that the whole record must satisfy. It may refer to files in its directory or below."""

    setting, reads_whole_record = RelativePath, True

    def __init__(self, setting: pathlib.Path, scope: Scope) -> None:
        super().__init__(setting, scope)
        self._validator = _compile_validator(setting, scope.surroundings.read)
        self._sensitive_paths = SensitivePaths(scope.sensitive, scope.declared)

    def failures(self, table: Table, row_mask: Mask) -> Failures:
        documents, is_valid = table.documents, self._is_valid
        rows = np.flatnonzero(row_mask).tolist()
        # Avro and Parquet can hold NaN and infinities, which the validator accepts under any bound.
        suspect_rows = rows if table.json_documents is None and _can_contain_non_finite(documents) else ()
        non_finite = {row for row in suspect_rows if _has_non_finite(documents[row])}
        failed_rows = [row for row in rows if row in non_finite or not is_valid(documents[row])]

        def explain_rows(rows: list[int]) -> list[str]:
            return [_NON_FINITE_MESSAGE if row in non_finite else self._explain_failure(table, row) for row in rows]

        return Failures(build_mask(failed_rows, len(table)), explain_rows)

    def _is_valid(self, document: Any) -> bool:
        try:
            return self._validator.is_valid(document)
        except ValueError:  # the schema reached a value of a type that JSON lacks
            try:
                return self._validator.is_valid(_as_json(document))
            except ValueError, TypeError, RecursionError:
                return False

    def _explain_failure(self, table: Table, row: int) -> str:
        document = table.documents[row]
        try:
            self._validator.validate(_as_json(document))
        except jsonschema_rs.ValidationError as error:
            masker = create_message_masker(self._sensitive_paths, table.batch, row, document)
            return truncate_message(self._format_error(error, masker))
        except ValueError, TypeError, RecursionError:
            pass
        return "the schema cannot be evaluated on this record"

    def _format_error(self, error: jsonschema_rs.ValidationError, masker: RecordMasker) -> str:
        path, instance = error.instance_path, error.instance
        steps = tuple(LIST_WILDCARD if isinstance(step, int) else step for step in path)
        visible_step_count = masker.count_visible_steps(steps)
        # The names inside a sensitive object are part of its value, and the validator's message quotes them.
        is_object_hidden = isinstance(instance, dict) and masker.has_hidden_names(steps, instance)
        if visible_step_count < len(steps) or is_object_hidden or self._sensitive_paths.contains_path(Path(steps)):
            visible_path = _format_instance_path(path[:visible_step_count])
            return f"{visible_path}: {REDACTED} fails the schema's '{error.kind.name}'"
        is_scalar = not isinstance(instance, dict | list)
        is_hidden = is_scalar and (masker.is_hidden(Path(steps), instance) if steps else masker.is_copy(instance))
        value_text = REDACTED if is_hidden else _format_value(instance)
        return f"{_format_instance_path(path)}: {error.message.replace(_VALUE_PLACEHOLDER, value_text)}"


def _can_contain_non_finite(documents: Sequence[Any]) -> bool:
    """A fast test with false positives, which avoids traversing the records in Python for nearly every batch."""
    try:
        return bool(_MSGPACK_NON_FINITE_PATTERN.search(msgspec.msgpack.encode(documents)))
    except TypeError, ValueError, OverflowError, RecursionError:
        return True


def _has_non_finite(document: Any) -> bool:
    values = [document]
    for value in values:  # the list grows during iteration
        if isinstance(value, dict | list):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, float) and not isfinite(value):
            return True
    return False


def _format_instance_path(path: list[str | int]) -> str:
    parts = (f"[{step}]" if isinstance(step, int) else f".{Path((step[:60],))}" for step in path)
    return "".join(parts).removeprefix(".") or "the record"


def _as_json(document: Any) -> Any:
    """Times, dates and UUIDs become their text, and bytes become base64."""
    return msgspec.to_builtins(document, builtin_types=[Decimal], str_keys=True, enc_hook=encode_datetime)


def _compile_validator(
    schema_path: pathlib.Path, read_file: Callable[[pathlib.Path], bytes]
) -> jsonschema_rs.Validator:
    def parse_schema(path: pathlib.Path) -> Any:
        content = read_file(path)
        try:
            return msgspec.json.decode(check_depth(content).decode("utf-8-sig"), type=dict | bool)
        except (msgspec.MsgspecError, ValueError) as error:
            raise ConfigError(f"{path} is not a JSON Schema: {error}") from None

    root_schema = parse_schema(schema_path)
    schema_directory = schema_path.parent.resolve()
    uri = (schema_directory / schema_path.name).as_uri()
    retrieval_errors: list[ConfigError] = []

    def fetch_reference(reference: str) -> Any:
        # References in a schema with an `$id` resolve against that URI instead of the file's.
        base_uris = [urljoin(base_uri, ".") for base_uri in (uri, urljoin(uri, str(root_schema.get("$id", ""))))]
        path = next((unquote(reference.removeprefix(base)) for base in base_uris if reference.startswith(base)), None)
        try:
            if path is None or path.startswith("/") or ".." in pathlib.Path(path).parts:
                raise ConfigError(f"{schema_path} refers to {reference}, which is outside its directory")
            return parse_schema(schema_path.parent / path)  # unresolved, because a link may change its target
        except ConfigError as error:
            retrieval_errors.append(error)
            raise

    try:
        return jsonschema_rs.validator_for(
            root_schema,
            base_uri=uri,
            retriever=fetch_reference,
            validate_formats=True,
            mask=_VALUE_PLACEHOLDER,
            pattern_options=jsonschema_rs.RegexOptions(),  # linear time, so no value can stall the gate
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        if retrieval_errors:
            raise retrieval_errors[0] from None
        pointer = "/".join(map(str, getattr(error, "instance_path", ())))
        location = f"at /{pointer}, " if pointer else ""
        cause = truncate_message(str(error).splitlines()[0].replace(_VALUE_PLACEHOLDER, "the value"))
        raise ConfigError(f"{schema_path} is not a usable JSON Schema: {location}{cause}") from None
