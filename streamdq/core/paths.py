"""Addresses of values in a record: `price`, `device.ip`, `imp[].bidfloor`, `"a.b"`, `$headers.trace`."""

import re
from dataclasses import dataclass
from functools import cached_property

from streamdq.core.errors import ConfigError, format_suggestion

LIST_WILDCARD = None  # the step for `[]`
MAX_STEPS = 32
_STEP_PATTERN = re.compile(r'(?:"((?:[^"]|"")*)"|([^."\[\]]+))((?:\[\])*)(?:\.(?=.)|\Z)', re.DOTALL)


@dataclass(frozen=True)
class Path:
    steps: tuple[str | None, ...]
    is_envelope: bool = False  # addresses the Kafka record's key, headers or timestamp instead of its value

    @classmethod
    def from_text(cls, text: str) -> Path:
        if text.startswith("$"):
            return cls._parse_envelope(text)
        steps: list[str | None] = []
        offset = 0
        while offset < len(text) or not steps:
            step_match = _STEP_PATTERN.match(text, offset)
            if step_match is None:
                raise ConfigError(f"'{text}' is not a field path, such as device.ip, items[].price or \"a.b\"")
            steps.append(step_match[2] or step_match[1].replace('""', '"'))
            steps += [LIST_WILDCARD] * (len(step_match[3]) // 2)
            offset = step_match.end()
        if len(steps) > MAX_STEPS:
            raise ConfigError(f"a field path has at most {MAX_STEPS} steps")
        return cls(tuple(steps))

    @classmethod
    def _parse_envelope(cls, text: str) -> Path:
        part, _, header = text[1:].partition(".")
        if re.fullmatch('".+"', header):
            header = header[1:-1].replace('""', '"')
        if text in ("$key", "$timestamp") or (part == "headers" and header):
            return cls((part, header) if header else (part,), is_envelope=True)
        hint = format_suggestion(text, ["$key", "$timestamp", f"$headers.{header or 'NAME'}"])
        raise ConfigError(f"'{text}' is not $key, $timestamp or $headers.NAME (put a field's name in \"quotes\"){hint}")

    @cached_property
    def text(self) -> str:
        if self.is_envelope:
            return "$" + ".".join(map(str, self.steps))
        return "".join("[]" if step is LIST_WILDCARD else "." + _quote_name(step) for step in self.steps)[1:]

    @cached_property
    def list_path(self) -> Path | None:
        """The list in which this path has one value per element. None if it has one value per record."""
        if LIST_WILDCARD not in self.steps:
            return None
        return Path(self.steps[: len(self.steps) - self.steps[::-1].index(LIST_WILDCARD)])

    @cached_property
    def flat_name(self) -> str | None:
        """The single name `device.ip`, as tables and log shippers flatten it. Read if the nested value is absent."""
        return self.text if len(self.steps) > 1 and self.list_path is None and not self.is_envelope else None

    def is_prefix_of(self, other: Path) -> bool:
        return self.is_envelope == other.is_envelope and other.steps[: len(self.steps)] == self.steps

    def __str__(self) -> str:
        return self.text


def _quote_name(name: str) -> str:
    return name if re.fullmatch(r'[^$."\[\]][^."\[\]]*', name) else '"' + name.replace('"', '""') + '"'


TIMESTAMP_PATH = Path.from_text("$timestamp")
