from typing import override

import msgspec
from confluent_kafka import KafkaError, KafkaException

from streamdq.core.batch import Batch
from streamdq.core.errors import Unavailable
from streamdq.core.kafka_names import TopicName
from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import TopicSpec, get_shared_cluster
from streamdq.infra.kafka.writer import send_batch
from streamdq.sinks.base import AlertRejected, Sink

_REJECTION_CODES = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE, KafkaError.INVALID_RECORD)


class Kafka(Sink):
    """Writes each alert as JSON to a topic of the gate's cluster, keyed by gate and monitor."""

    topic: TopicName
    """If it is missing, it is created with one partition and up to three replicas."""

    @override
    def send(self, alert: Alert, connections: Connections) -> None:
        cluster = get_shared_cluster(connections)
        cluster.ensure_topic(TopicSpec(self.topic))
        key = f"{alert.gate}/{alert.monitor}".encode()
        try:
            send_batch(cluster, Batch([msgspec.json.encode(alert)], self.topic, keys=[key]))
        except Unavailable as error:
            if isinstance(cause := error.__cause__, KafkaException) and cause.args[0].code() in _REJECTION_CODES:
                raise AlertRejected(error.cause, error.dependency) from None
            raise
