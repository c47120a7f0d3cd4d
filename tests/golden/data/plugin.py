"""A third-party package, written from docs/plugins.md and the built-in examples to which it refers."""

from importlib.metadata import entry_points
from pathlib import Path

import numpy as np

import streamdq
from streamdq.core.formats.base import Format, Undecodable
from streamdq.formats.settings import FormatSettings
from streamdq.sinks.base import Sink
from streamdq.sources.files import FileSource


class MultipleOf(streamdq.Expression):
    """The value divides by this number."""

    setting, types = int, ("integer",)

    def __init__(self, setting, scope):
        super().__init__(setting, scope)
        if setting == 0:
            raise streamdq.ConfigError("multiple_of must not be 0")
        self.passes = self.column.value % setting == 0
        self.problem = f"not a multiple of {setting}"


class NotListed(streamdq.Condition):
    """The value is not a line of this file."""

    setting, types = str, ("string",)

    def __init__(self, setting, scope):
        super().__init__(setting, scope)
        self.blocked = scope.surroundings.read(Path(setting).absolute()).decode().split()

    def failures(self, table, row_mask):
        column = self.columns[0]
        mask = np.array([value in self.blocked for value in table.series(column).to_list()]) & row_mask
        return streamdq.Failures(
            mask, lambda rows: [f"{text}, which is listed" for text in table.describe(column, rows)]
        )


def check_not_seven(record):
    return "n must not be 7" if record.get("n") == 7 else None


class Pairs(Format):
    """Records such as `n=5;country=FR`."""

    def __init__(self, separator):
        self.separator = separator

    def decoder(self, paths):
        def decode_record(value):
            if b"=" not in value:
                raise Undecodable("no pairs")
            pairs = (pair.split("=") for pair in value.decode().split(self.separator))
            return {name: int(text) if text.isdigit() else text for name, text in pairs}

        return decode_record


class PairsSettings(FormatSettings):
    separator: str = ";"

    def open(self, connections):
        return Pairs(self.separator)


class PairsFile(FileSource):
    format = Pairs(";")

    def read(self, file, rules):
        # The batch class has no documented import path, so the built-in line reader creates the batches.
        return entry_points(group="streamdq.sources")["jsonl"].load().read(self, file, rules)


class FileSink(Sink):
    """Appends each alert to a file."""

    path: str

    def send(self, alert, connections):
        with Path(self.path).open("a") as file:
            file.write(f"{alert.gate} {alert.monitor} {alert.status} {connections.kafka}\n")
