"""Example records, kept beside a rule file, each with the rules that it should fail."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from streamdq.config.keywords.lookup import InRedisSet
from streamdq.config.rules import load_rules
from streamdq.config.yaml_file import open_yaml_file
from streamdq.core.decimals import mark_number, unquote_numbers
from streamdq.core.errors import ConfigError, StreamdqError, format_suggestion
from streamdq.core.fieldtypes import TimestampType
from streamdq.core.ruleset import RuleSet
from streamdq.core.settings import Settings
from streamdq.core.verdicts import Violation
from streamdq.sources.memory import Judge, Record

_EXAMPLES_SUFFIX = ".examples"


def _parse_timestamp_ms(value: Any) -> int:
    microseconds = TimestampType(None if isinstance(value, str) else "ms").convert(value)
    if microseconds is None:
        raise ValueError("must be ISO 8601 text or epoch milliseconds")
    return microseconds // 1000


def _to_json_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    try:
        return unquote_numbers(json.dumps(value, default=_mark_decimal))
    except TypeError, ValueError:
        raise ValueError("contains a value that cannot be encoded as JSON") from None


def _mark_decimal(value: Any) -> str:
    if type(value) is not Decimal:
        raise TypeError
    return mark_number(value)


def _coerce_integer_to_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


TimestampMs = Annotated[int, BeforeValidator(_parse_timestamp_ms), WithJsonSchema({"type": ["string", "integer"]})]
Text = Annotated[str, BeforeValidator(_coerce_integer_to_text, json_schema_input_type=str | int)]


class Message(Settings):
    record: Annotated[Any, AfterValidator(_to_json_text)]
    """The value: a mapping, a string that is used as the raw bytes, or null for a tombstone."""
    key: Text | None = None
    headers: dict[str, Text] = {}
    timestamp: TimestampMs | None = None
    """The Kafka timestamp, as ISO 8601 text or epoch milliseconds."""


class Example(Message):
    fails: list[str] = []
    """Every rule that the record should fail, warnings included."""
    after: list[Message] = []
    """Records that are evaluated before this one, for uniqueness rules."""


class ExamplesFile(Settings):
    timestamp: TimestampMs | None = None
    """The Kafka timestamp of records that do not set one. Without one, rules on delay are not checked."""
    redis_sets: dict[str, list[Text]] = {}
    """The members of each Redis set that the rules use."""
    examples: Annotated[dict[str, Example], Field(min_length=1)]
    """Examples by name. Each is evaluated independently."""


class ExampleResult(TypedDict):
    path: str
    example: str
    passed: bool
    unexpected: list[Violation]
    missing: list[str]  # rules that should have failed and did not
    unchecked: NotRequired[list[str]]  # `exists_in` rules that apply to the record, which need a gate


@dataclass(frozen=True)
class ExampleSuite:
    path: Path
    settings: ExamplesFile
    rules: RuleSet

    def run(self) -> Iterator[ExampleResult]:
        path = str(self.path)
        for name, example in self.settings.examples.items():
            judge = Judge(self.rules)
            for message in example.after:
                judge.judge([self._build_record(message)])
            [verdict] = judge.judge([self._build_record(example)])
            violations = verdict.violations
            unchecked = [rule.name for rule, _ in self.rules.reference_rules if rule.name in verdict.unchecked]
            failed_rules = {violation["rule"] for violation in violations}
            unexpected = [violation for violation in violations if violation["rule"] not in example.fails]
            missing = [rule for rule in example.fails if rule not in failed_rules and rule not in unchecked]
            passed = not unexpected and not missing
            result = ExampleResult(path=path, example=name, passed=passed, unexpected=unexpected, missing=missing)
            if unchecked:
                result["unchecked"] = unchecked
            yield result

    def _build_record(self, message: Message) -> Record:
        timestamp_ms = self.settings.timestamp if message.timestamp is None else message.timestamp
        return Record(message.record, message.key, message.headers, timestamp_ms)


def load_examples(path: Path) -> ExampleSuite:
    with open_yaml_file(path) as data:
        settings = ExamplesFile.model_validate(data)
        if not path.stem.endswith(_EXAMPLES_SUFFIX):
            raise ConfigError(f"the examples for NAME.yaml must be in NAME{_EXAMPLES_SUFFIX}.yaml, beside it")
        rules = load_rules(path.with_name(path.stem.removesuffix(_EXAMPLES_SUFFIX) + path.suffix))
        for name, example in settings.examples.items():
            for index, rule in enumerate(example.fails):
                if rule not in rules.names:
                    message = f"there is no rule '{rule}'{format_suggestion(rule, rules.names)}"
                    raise ConfigError(message, ("examples", name, "fails", index))
        for keyword in (keyword for rule in rules.rules for keyword in rule.keywords):
            if isinstance(keyword, InRedisSet):
                if keyword.key not in settings.redis_sets:
                    raise ConfigError(f"list the members of '{keyword.key}' here", ("redis_sets",))
                keyword.stub_members = set(settings.redis_sets[keyword.key])
    # Sampling could skip a rule that the example should fail.
    unsampled_rules = tuple(replace(rule, sample_rate=1.0) for rule in rules.rules)
    return ExampleSuite(path, settings, replace(rules, rules=unsampled_rules))


def select_example_files(files: Iterable[Path], explicit_paths: Iterable[Path]) -> list[Path]:
    """Return the examples files in `files`, plus that of each rule file in `explicit_paths`, even if it is missing."""
    example_files = [file for file in files if file.stem.endswith(_EXAMPLES_SUFFIX)]
    for path in explicit_paths:
        if not path.is_dir() and not path.stem.endswith(_EXAMPLES_SUFFIX):
            example_files.append(path.with_name(path.stem + _EXAMPLES_SUFFIX + path.suffix))
    if not example_files:
        raise StreamdqError(f"there are no examples; put those for NAME.yaml in NAME{_EXAMPLES_SUFFIX}.yaml, beside it")
    return list(dict.fromkeys(example_files))
