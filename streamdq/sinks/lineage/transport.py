"""Delivers one event, over HTTP or Kafka."""

from openlineage.client.event_v2 import RunEvent
from openlineage.client.serde import Serde

from streamdq.core.batch import Batch
from streamdq.core.errors import StreamdqError
from streamdq.infra.connections import Connections
from streamdq.infra.http import HttpStatusError, post_json
from streamdq.infra.kafka.cluster import TopicSpec, get_shared_cluster
from streamdq.infra.kafka.writer import send_batch
from streamdq.sinks.lineage.settings import Catalogue

_TIMEOUT_SECONDS = 10
_NON_RETRYABLE_STATUSES = (400, 413, 422)


def send_event(event: RunEvent, catalogue: Catalogue, connections: Connections) -> None:
    """Raise `Unavailable` for a retryable failure."""
    payload = Serde.to_json(event).encode()
    if catalogue.topic:
        # The library's Kafka transport does not report delivery failures. The key matches the one that it uses.
        key = f"run:{event.job.namespace}/{event.job.name}"
        cluster = get_shared_cluster(connections)
        cluster.ensure_topic(TopicSpec(catalogue.topic))
        send_batch(cluster, Batch([payload], catalogue.topic, keys=[key.encode()]))
    elif catalogue.url:
        headers = {"Authorization": f"Bearer {catalogue.api_key.get_secret_value()}"} if catalogue.api_key else {}
        try:
            post_json("catalogue", catalogue.url.get_secret_value(), payload, headers, _TIMEOUT_SECONDS)
        except HttpStatusError as error:
            if error.status in _NON_RETRYABLE_STATUSES:
                raise StreamdqError(f"the catalogue rejected it with status {error.status}") from None
            raise
