"""The latest status of each gate, published by its monitor agent, so that any command or worker can list all gates."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import msgspec

from streamdq.core.batch import Batch, Headers
from streamdq.core.errors import StreamdqError, format_suggestion
from streamdq.core.ruleset import RuleSet
from streamdq.core.units import DAY_MS
from streamdq.core.unmatched_fields import UnmatchedField
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.activity import Measurement
from streamdq.infra.topics.internal_topic import JsonTopic


class MonitorStatus(msgspec.Struct, kw_only=True):
    name: str
    measure: str
    subject: str | None  # the field or rule that is measured
    by: str | None
    unit: str
    window_seconds: float
    description: str | None
    learning: bool  # an anomaly monitor that has no baseline yet
    latest: Measurement | None
    causes: list[str]  # the upstream gates that inhibit its open incidents


class Status(msgspec.Struct, kw_only=True):
    version: int = 1
    gate: str
    reported_at: datetime = msgspec.field(name="at")
    rules: list[str]
    monitors: list[str]
    scores: dict[str, float]
    source: str | None = None
    clean: str | None = None
    upstream: list[str] = []  # as declared in the topology
    quarantine_open: int | None = None  # None while it is not known
    quarantine_expires_at: datetime | None = None  # when retention may first delete the oldest open record
    quarantine: str | None = None
    lag: int | None = None  # number of uncommitted source offsets
    deferred_lag: int | None = None  # pending offsets of the deferred topic; None without that topic, or if not known
    watermark: datetime | None = msgspec.field(name="clock", default=None)  # monitors have all records before it
    monitor_statuses: list[MonitorStatus] = msgspec.field(name="watching", default_factory=list)
    scheduled: dict[str, datetime | None] = {}  # next due time, by scheduled check
    unmatched_fields: list[UnmatchedField] = []
    rules_fingerprint: str | None = None

    def is_upstream_of(self, other: Status) -> bool:
        return self.clean is not None and self.clean == other.source


STATUS = JsonTopic(
    "streamdq.status",
    is_compacted=True,
    retention_ms=30 * DAY_MS,
    value_type=Status,
    get_key=lambda status: status.gate,
)


class MaskStatus(NamedTuple):
    """Stored in the headers of a status record, since the API returns all of `Status`."""

    key_id: str | None  # of `mask: hash`
    settings: list[str]  # from `FieldMask.format_setting`

    @classmethod
    def from_rules(cls, rules: RuleSet) -> MaskStatus:
        return cls(rules.mask_key_id, [mask.format_setting() for mask in rules.masks])


_MASK_KEY_HEADER, _MASK_HEADER = "mask_key_id", "mask"


def encode_status(status: Status, masks: MaskStatus) -> Batch:
    headers: Headers = [(_MASK_HEADER, setting.encode()) for setting in masks.settings]
    if masks.key_id:
        headers = [*headers, (_MASK_KEY_HEADER, masks.key_id.encode())]
    batch = STATUS.encode([status])
    return replace(batch, headers=[headers]) if headers else batch


def read_mask_status(cluster: Cluster, gate: str) -> MaskStatus:
    """Return the masks of `gate` at its latest status."""
    latest_headers: Headers = []
    for batch in STATUS.read(cluster):
        for key, headers in zip(batch.keys or (), batch.headers or (), strict=True):
            if key == gate.encode():
                latest_headers = headers or []
    texts = [(name, value.decode(errors="replace")) for name, value in latest_headers if value]
    return MaskStatus(dict(texts).get(_MASK_KEY_HEADER), [text for name, text in texts if name == _MASK_HEADER])


def decode_latest_statuses(batch: Batch) -> dict[str, Status]:
    """Return the statuses by gate. Only the last record of each key is decoded, since it supersedes the others."""
    latest_payloads = dict(zip(batch.keys or (), batch.values, strict=True))
    return {status.gate: status for status in STATUS.decode(latest_payloads.values())}


def read_statuses(cluster: Cluster) -> dict[str, Status]:
    return {gate: status for batch in STATUS.read(cluster) for gate, status in decode_latest_statuses(batch).items()}


def read_gate_status(cluster: Cluster, gate: str) -> Status:
    statuses = read_statuses(cluster)
    if gate not in statuses:
        raise StreamdqError(f"no gate named '{gate}' has run on this cluster{format_suggestion(gate, statuses)}")
    return statuses[gate]
