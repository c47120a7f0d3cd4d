"""The incidents topic, keyed by incident id. The latest record of an id is the incident's state."""

from streamdq.core.monitors.incident import Incident
from streamdq.core.units import DAY_MS
from streamdq.infra.kafka.cluster import Cluster
from streamdq.infra.topics.internal_topic import JsonTopic

INCIDENTS = JsonTopic(
    "streamdq.incidents",
    is_compacted=True,
    retention_ms=365 * DAY_MS,
    value_type=Incident,
    get_key=lambda incident: incident.id,
)


def read_incidents(cluster: Cluster) -> list[Incident]:
    """Return the latest state of each incident, oldest first."""
    latest_by_id = {incident.id: incident for incident in INCIDENTS.read_all(cluster)}
    return sorted(latest_by_id.values(), key=lambda incident: incident.opened_at)
