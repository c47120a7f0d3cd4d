"""Three Kafka brokers as local processes. Each is also a controller, so any one of them can be stopped."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import batched

from tests.services.kafka import BROKER_SETTINGS, Kafka, build_listener_settings, create_kafka_process
from tests.services.server import HOST, find_free_ports

_NODE_IDS = (1, 2, 3)
_REPLICATION_SETTINGS = {
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.min.isr": 2,
}


@dataclass(frozen=True)
class KafkaCluster:
    brokers: dict[int, Kafka]  # by node id

    @property
    def address(self) -> str:
        return ",".join(broker.address for broker in self.brokers.values())


@contextmanager
def run_kafka_cluster(settings: Mapping[str, object] | None = None) -> Iterator[KafkaCluster]:
    """An empty cluster, with `settings` overriding those of every broker. May raise ServiceUnavailableError."""
    ports_by_node = dict(zip(_NODE_IDS, batched(find_free_ports(3 * len(_NODE_IDS)), 3, strict=True), strict=True))
    voters = ",".join(f"{node_id}@{HOST}:{ports[2]}" for node_id, ports in ports_by_node.items())
    with ExitStack() as exit_stack:
        brokers = {}
        for node_id, ports in ports_by_node.items():
            node_settings = {**BROKER_SETTINGS, **_REPLICATION_SETTINGS, **build_listener_settings(ports)}
            node_settings |= {"node.id": node_id, "controller.quorum.voters": voters}
            process = exit_stack.enter_context(create_kafka_process({**node_settings, **(settings or {})}))
            process.start()  # without waiting, so that the brokers start concurrently
            brokers[node_id] = Kafka(process, f"{HOST}:{ports[0]}")
        for broker in brokers.values():
            broker.start()
        yield KafkaCluster(brokers)
