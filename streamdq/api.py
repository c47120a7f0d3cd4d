"""The Python API. Import these names from `streamdq`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, NoReturn, override

from streamdq.analysis.profile import Profile, profile_source
from streamdq.config.topology import load_topology
from streamdq.core.batch import Batch
from streamdq.core.ruleset import RuleSet
from streamdq.formats.json.codec import JsonFormat
from streamdq.infra.connections import Connections
from streamdq.sources import Source, SourceOptions, open_source
from streamdq.sources.memory import Record, Value, build_batch

if TYPE_CHECKING:
    import faust


def attach(
    app: "faust.App",  # noqa: UP037 - inspect.signature evaluates annotations, and faust is not imported
    topology: str | os.PathLike[str],
    connections: Connections | None = None,
) -> None:
    """Add a gate to `app` before the app starts. Its metrics go to prometheus-client's default registry."""
    from streamdq.worker.gates import GateService

    connections = connections or Connections.from_environment()
    GateService(app, [load_topology(topology, connections)], connections)


def profile_of(
    source: str | os.PathLike[str] | Iterable[Record | Value],
    *,
    rules: RuleSet | None = None,
    unmask: bool = False,
    connections: Connections | None = None,
) -> Profile:
    """Profile a file, a glob, `kafka:TOPIC`, or records as `Judge` takes them.

    Unless `unmask` is set, it omits the sensitive values of `rules`, and those that look like secrets or personal data.
    """
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        opened_source = open_source(name, SourceOptions(), connections or Connections.from_environment())
        return profile_source(opened_source, name, rules=rules, unmask=unmask)
    if isinstance(source, Mapping | bytes):
        raise TypeError("profile_of takes a source or a list of records; for one, call profile_of([record])")
    return profile_source(_InMemorySource(source), rules=rules, unmask=unmask)


class _InMemorySource(Source):
    format = JsonFormat()

    def __init__(self, records: Iterable[Record | Value]) -> None:
        self._records = iter(records)

    @classmethod
    @override
    def open(cls, location: str, options: SourceOptions, connections: Connections) -> NoReturn:
        raise TypeError("records in memory have no location")

    @override
    def batches(self, rules: RuleSet | None = None) -> Iterator[Batch]:
        while records := list(islice(self._records, 2000)):
            yield build_batch(records, self.done)
            self.done += len(records)
