"""Kafka with a topic creation policy and tiered storage, like a managed service. Always a local process."""

from contextlib import contextmanager
from pathlib import Path

from tests.services.kafka import BROKER_SETTINGS, Kafka, build_listener_settings, create_kafka_process
from tests.services.server import HOST, find_free_ports

_SETTINGS = {
    "create.topic.policy.class.name": "RestrictivePolicy",
    "remote.log.storage.system.enable": "true",
    "remote.log.storage.manager.class.name": "DiscardingStorage",
    "remote.log.metadata.manager.listener.name": "INTERNAL",
    "rlmm.config.remote.log.metadata.topic.replication.factor": 1,
    "rlmm.config.remote.log.metadata.topic.min.isr": 1,
    "rlmm.config.remote.log.metadata.topic.num.partitions": 1,
}


@contextmanager
def run_managed_kafka():
    ports = find_free_ports(3)
    sources = [Path(__file__).with_name(f"{name}.java") for name in ("RestrictivePolicy", "DiscardingStorage")]
    with create_kafka_process(BROKER_SETTINGS | build_listener_settings(ports) | _SETTINGS, sources) as process:
        kafka = Kafka(process, f"{HOST}:{ports[0]}")
        kafka.start()
        yield kafka
