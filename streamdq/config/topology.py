"""Topology files: the topics, rules, sinks and scheduled checks of one gate."""

import graphlib
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from streamdq.config.lineage import load_lineage
from streamdq.config.rules import compile_rules, load_rules
from streamdq.config.scheduled import MAX_CHECKS, CheckName, ScheduledCheck, ScheduledSettings, compile_check
from streamdq.config.sinks import load_sink
from streamdq.config.yaml_file import open_yaml_file, require_file
from streamdq.core.errors import ConfigError, StreamdqError, format_suggestion
from streamdq.core.kafka_names import GateName, TopicName
from streamdq.core.monitors.monitor import Monitor
from streamdq.core.ruleset import RuleSet
from streamdq.core.settings import RelativePath, Settings, prefix_config_errors
from streamdq.core.units import DAY_MS, MINUTE_MS, Duration, UnitFraction
from streamdq.formats.settings import FormatSettings, parse_format_settings
from streamdq.infra.clock import get_now_ms
from streamdq.infra.connections import Connections
from streamdq.infra.files import FileSnapshot, use_snapshot
from streamdq.sinks.base import Sink
from streamdq.sinks.lineage.settings import Catalogue

_SHADOW_SUFFIX = ".shadow"


def _parse_start(value: Any) -> Any:
    if value in ("earliest", "latest"):
        return value
    with suppress(TypeError, ValueError):
        start_time = datetime.fromisoformat(value)
        return start_time.replace(tzinfo=start_time.tzinfo or UTC)
    suggestion = format_suggestion(str(value), ["earliest", "latest"])
    raise ValueError(f"must be 'earliest', 'latest' or a time such as 2026-01-31T09:00Z{suggestion}")


_START_SCHEMA = {"anyOf": [{"enum": ["earliest", "latest"]}, {"type": "string", "pattern": "^[0-9]{4}"}]}
Start = Annotated[
    Literal["earliest", "latest"] | datetime, BeforeValidator(_parse_start), WithJsonSchema(_START_SCHEMA)
]


class ValidationTopics(Settings):
    requests: TopicName
    """Gates may share it, if every worker that runs one of them runs them all."""
    responses: TopicName
    partitions: Annotated[int, Field(ge=1, le=1000)] = 3
    """The partition count of each of these topics, if the worker creates it."""
    answers_expire: Annotated[Duration, Field(le=DAY_MS)] = 10 * MINUTE_MS
    """How long the response to a request can be fetched over HTTP."""

    @property
    def group(self) -> str:
        return f"streamdq.requests:{self.requests}"


class TopologySettings(Settings):
    gate: GateName
    """Names the consumer group, the claims in Redis and the metrics. A new name starts with no state."""
    source: TopicName = ""
    """Omit both source and rules for a topology that has only scheduled checks."""
    clean: TopicName | None = None
    """Omit both clean and quarantine to observe only."""
    quarantine: TopicName | None = None
    rules: RelativePath | None = None
    format: Any = "json"
    """`json`, `avro` or `protobuf`, or a mapping of `type` and that format's settings."""
    delivery: Literal["exactly-once", "at-least-once"] = "exactly-once"
    """At-least-once is for brokers without transactions. It may repeat records after a crash."""
    start: Start = "earliest"
    """Where a new gate starts: `earliest`, `latest`, or an ISO 8601 time, which is UTC by default."""
    sample: Annotated[UnitFraction, Field(gt=0)] = 1.0
    """The fraction of records that an observe-only gate evaluates."""
    notify: list[RelativePath] = []
    """Sink files: the destinations of the monitors' alerts."""
    upstream: list[GateName] = []
    """Gates whose incidents can inhibit this gate's alerts. A gate whose clean topic is `source` is included."""
    validation: ValidationTopics | None = None
    """Topics on which applications request and receive the gate's verdict on a record."""
    scheduled: Annotated[dict[CheckName, ScheduledSettings], Field(max_length=MAX_CHECKS)] = {}
    """Checks of files, queries and topics, by name, which run on a cron or when triggered."""
    lineage: RelativePath | None = None
    """A lineage file: the destination of OpenLineage events."""
    owner: Annotated[str, Field(max_length=1000)] | None = None
    """The gate's owner in a data catalogue, such as team:ads."""

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        has_only_scheduled_checks = self.scheduled and not (self.source or self.rules or self.clean or self.validation)
        for key in ("source", "rules"):
            if not has_only_scheduled_checks and not getattr(self, key):
                raise ConfigError(f"'{key}' is missing")
        if self.gate.endswith(_SHADOW_SUFFIX):
            raise ConfigError(f"names that end in {_SHADOW_SUFFIX} are reserved for shadow runs", ("gate",))
        if (self.clean is None) != (self.quarantine is None):
            raise ConfigError("set both clean and quarantine, or neither to observe only")
        for key in ("clean", "quarantine"):
            if getattr(self, key) == self.source:
                raise ConfigError("is also the source, so the gate would consume its own output", (key,))
        if self.clean and self.clean == self.quarantine:
            raise ConfigError("must differ from clean", ("quarantine",))
        if self.clean and self.sample < 1:
            raise ConfigError("only an observe-only gate can sample whole records; sample single rules", ("sample",))
        if self.validation:
            topics = {self.validation.requests, self.validation.responses}
            if len(topics - {self.source, self.clean, self.quarantine}) < 2:
                raise ConfigError("requests and responses each need a separate topic", ("validation",))
        return self

    @property
    def group(self) -> str:
        # An observer's offsets must not make an enforcing gate of the same name skip records.
        return f"streamdq.{self.gate}" if self.clean else f"streamdq.{self.gate}:observe"

    @property
    def is_observe_only(self) -> bool:
        return self.clean is None

    @property
    def monitors_group(self) -> str:
        return f"{self.group}:monitors"


@dataclass(frozen=True)
class Topology:
    path: Path
    settings: TopologySettings
    rules: RuleSet
    format: FormatSettings
    sinks: dict[str, Sink]  # by file name, without its suffix
    upstream: frozenset[str]
    shadow_start_ms: int | None = None  # when a shadow run began; None for any other gate
    scheduled: dict[str, ScheduledCheck] = field(default_factory=dict)
    lineage: Catalogue | None = None
    startup_files: FileSnapshot = field(default_factory=dict, repr=False)  # that built `format` and `lineage`
    rule_files: FileSnapshot = field(default_factory=dict, repr=False)  # that built `rules`

    @property
    def monitors(self) -> tuple[Monitor, ...]:
        """The gate's monitors, followed by those of its scheduled checks."""
        check_monitors = [monitor for check in self.scheduled.values() for monitor in check.rules.monitors]
        return (*self.rules.monitors, *check_monitors)


@dataclass(frozen=True, repr=False)
class TopologySnapshot:
    """The input from which another process builds the same record path, even if the files have changed since."""

    path: Path
    settings: TopologySettings
    shadow_start_ms: int | None
    startup_files: FileSnapshot
    rule_files: FileSnapshot
    fingerprint: str

    @classmethod
    def from_topology(cls, topology: Topology) -> Self:
        files = topology.startup_files, topology.rule_files
        return cls(topology.path, topology.settings, topology.shadow_start_ms, *files, topology.rules.fingerprint)

    def load_topology(self, connections: Connections) -> Topology:
        """Omit the sinks, the upstream gates and the scheduled checks."""
        settings = self.settings
        with use_snapshot(self.startup_files):
            record_format = parse_format_settings(settings.format, self.path.parent)
            lineage = load_lineage(settings.lineage) if settings.lineage and not self.shadow_start_ms else None
        rules = self.load_rules(connections)
        return Topology(
            self.path, settings, rules, record_format, {}, frozenset(), self.shadow_start_ms, lineage=lineage
        )

    def load_rules(self, connections: Connections) -> RuleSet:
        rules = _load_topology_rules(self.settings, connections, self.rule_files)
        if rules.fingerprint != self.fingerprint:  # a plug-in read a file that is not in the snapshot
            raise StreamdqError(f"{self.settings.rules}: loaded the rules {rules.fingerprint}, not {self.fingerprint}")
        return rules


def load_topology(path: str | os.PathLike[str], connections: Connections | None = None) -> Topology:
    path = Path(path)
    with open_yaml_file(path) as data:
        settings = TopologySettings.model_validate(data, context={"base_directory": path.parent})
        require_file(settings.rules, "rules")
        require_file(settings.lineage, "lineage")
        for index, sink_path in enumerate(settings.notify):
            require_file(sink_path, "notify", index)
        with prefix_config_errors("format"), use_snapshot({}) as startup_files:
            record_format = parse_format_settings(settings.format, path.parent)
        if len({sink_path.stem for sink_path in settings.notify}) < len(settings.notify):
            raise ConfigError("sinks are identified by their file names, which must differ", ("notify",))
        checks = {}
        for name, check_settings in settings.scheduled.items():
            with prefix_config_errors("scheduled", name):
                checks[name] = compile_check(name, check_settings, path.parent, connections)
    rule_files: FileSnapshot = {}
    rules = _load_topology_rules(settings, connections, rule_files)
    sinks = {sink_path.stem: load_sink(sink_path) for sink_path in settings.notify}
    upstream = frozenset(settings.upstream) - {settings.gate}
    with use_snapshot(startup_files):
        lineage = load_lineage(settings.lineage) if settings.lineage else None
    topology = Topology(path, settings, rules, record_format, sinks, upstream, scheduled=checks, lineage=lineage)
    return replace(topology, startup_files=startup_files, rule_files=rule_files)


def load_shadow_topology(path: Path, rules_path: Path, connections: Connections | None = None) -> Topology:
    """Load an observe-only copy of the gate, under another name, with the rules at `rules_path` and no sinks."""
    with open_yaml_file(path) as data:
        settings = TopologySettings.model_validate(data, context={"base_directory": path.parent})
        if not settings.source:
            raise ConfigError("has no source, which a shadow run requires")
        with prefix_config_errors("format"), use_snapshot({}) as startup_files:
            record_format = parse_format_settings(settings.format, path.parent)
    overrides = {"gate": settings.gate + _SHADOW_SUFFIX, "rules": rules_path, "start": "latest"}
    disabled: dict[str, Any] = {"clean": None, "quarantine": None, "validation": None, "notify": [], "upstream": []}
    settings = settings.model_copy(update=overrides | disabled)
    start_ms = get_now_ms()
    rule_files: FileSnapshot = {}
    rules = _load_topology_rules(settings, connections, rule_files)
    topology = Topology(path, settings, rules, record_format, sinks={}, upstream=frozenset(), shadow_start_ms=start_ms)
    return replace(topology, startup_files=startup_files, rule_files=rule_files)


def reload_rules(topology: Topology, connections: Connections | None) -> Topology:
    rule_files: FileSnapshot = {}
    rules = _load_topology_rules(topology.settings, connections, rule_files)
    return replace(topology, rules=rules, rule_files=rule_files)


def _load_topology_rules(settings: TopologySettings, connections: Connections | None, files: FileSnapshot) -> RuleSet:
    with use_snapshot(files):
        rules = load_rules(settings.rules, connections) if settings.rules else compile_rules({}, Path())
    for monitor in rules.monitors:
        if monitor.name.partition(".")[0] in settings.scheduled and "." in monitor.name:
            raise StreamdqError(f"{settings.rules}: the name '{monitor.name}' is reserved for a scheduled check")
    if settings.sample < 1:  # every failure rate is then an estimate
        monitors = [replace(monitor, is_sampled=monitor.measure.input_type == "failure") for monitor in rules.monitors]
        rules = replace(rules, monitors=tuple(monitors))
    return rules


def load_topologies(paths: Iterable[Path], connections: Connections | None = None) -> list[Topology]:
    """Load gates that run together, and reject conflicts between them."""
    by_gate: dict[str, Topology] = {}
    by_request_topic: dict[str, Topology] = {}
    topic_graph = graphlib.TopologicalSorter[str]()
    for path in dict.fromkeys(paths):
        topology = load_topology(path, connections)
        settings = topology.settings
        if (other := by_gate.setdefault(settings.gate, topology)) is not topology:
            raise StreamdqError(f"{path}: the gate '{settings.gate}' is also in {other.path}")
        for output_topic in filter(None, (settings.clean, settings.quarantine)):
            topic_graph.add(output_topic, settings.source)
        if validation := settings.validation:
            topic_graph.add(validation.responses, validation.requests)
            other = by_request_topic.setdefault(validation.requests, topology)
            if other.settings.validation != validation:
                raise StreamdqError(f"{path}: validation differs from {other.path}, which has the same requests")
    try:
        topic_graph.prepare()
    except graphlib.CycleError as error:
        raise StreamdqError(f"the gates' topics form a cycle: {' -> '.join(error.args[1])}") from None
    for topology in by_gate.values():
        _check_referenced_masks(topology, by_gate.values())
    return [_add_upstream_gates(topology, by_gate.values()) for topology in by_gate.values()]


def _check_referenced_masks(topology: Topology, topologies: Collection[Topology]) -> None:
    """Reject an `exists_in` rule that every record would fail, because another gate masks the referenced field."""
    # If a gate masks the source too, the rule may compare two hashes.
    is_source_masked = any(
        other.rules.mask_key_id for other in topologies if other.settings.clean == topology.settings.source
    )
    for (rule, reference), writer in product(topology.rules.reference_rules, topologies):
        path = reference.referenced_column.path
        for mask in writer.rules.masks if writer.settings.clean == reference.topic else ():
            can_match = mask.exempt_cases or (mask.method == "hash" and (reference.hasher or is_source_masked))
            if mask.column.path.is_prefix_of(path) and not can_match:
                hint = f"add 'mask: hash' to {reference.columns[0].path}, or " * (mask.method == "hash")
                raise StreamdqError(
                    f"{topology.path}: {rule.name} cannot find {path} in {reference.topic}, because the gate "
                    f"'{writer.settings.gate}' has 'mask: {mask.method}' on {mask.column.path}; "
                    f"{hint}refer to {writer.settings.source}"
                )


def _add_upstream_gates(topology: Topology, topologies: Iterable[Topology]) -> Topology:
    gates = {other.settings.gate for other in topologies if other.settings.clean == topology.settings.source}
    return replace(topology, upstream=topology.upstream | gates)
