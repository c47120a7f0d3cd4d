"""Apache Kafka as one KRaft node."""

import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from tests.services import maven
from tests.services.container import Container, is_docker_available
from tests.services.process import Process
from tests.services.server import HOST, Server, ServiceUnavailableError, find_free_ports, start_and_wait

KAFKA_VERSION = "4.4.0"
MIN_JAVA_VERSION = 25
CLUSTER_ID = "c3RyZWFtZHEtdGVzdGluZw"

# These shorten the wait for compaction, for a first group join, and for the abort of a killed worker's transaction.
_SHORT_TIMINGS = {
    "log.cleaner.backoff.ms": 500,
    "group.initial.rebalance.delay.ms": 0,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1000,
}
DEFAULT_TIMINGS = dict.fromkeys(_SHORT_TIMINGS)  # a local broker omits a setting whose value is None
BROKER_SETTINGS = {
    "node.id": 1,
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT",
    "inter.broker.listener.name": "INTERNAL",
    "auto.create.topics.enable": "false",
    # One node can hold only one replica, and Kafka's 50 partitions per internal topic are slow to create.
    "offsets.topic.replication.factor": 1,
    "offsets.topic.num.partitions": 2,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "transaction.state.log.num.partitions": 2,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
    **_SHORT_TIMINGS,
}


class Kafka:
    def __init__(self, server: Server, address: str) -> None:
        self._server = server
        self.address = address

    def start(self) -> None:
        """Start on the same ports and data, and return once the broker is ready."""
        start_and_wait(self._server, self._is_ready)

    def stop(self) -> None:
        self._server.terminate_process()

    def kill_process(self) -> None:
        self._server.kill_process()

    def _is_ready(self) -> bool:
        # Refused connections are expected. A client that is never polled sends nothing to its logger.
        settings = {"bootstrap.servers": self.address, "reconnect.backoff.max.ms": 100}
        admin = AdminClient(settings, logger=logging.getLogger(__name__))
        try:
            return bool(admin.list_topics(timeout=1).brokers)
        except KafkaException:
            return False


@contextmanager
def run_kafka(settings: Mapping[str, object] | None = None) -> Iterator[Kafka]:
    """An empty broker, with `settings` overriding BROKER_SETTINGS. May raise ServiceUnavailableError."""
    port, *other_ports = find_free_ports(3)
    bind_host = "0.0.0.0" if is_docker_available() else HOST  # a published port cannot reach a container's loopback
    settings = {**BROKER_SETTINGS, **build_listener_settings([port, *other_ports], bind_host), **(settings or {})}
    with _create_container(settings, port) if is_docker_available() else create_kafka_process(settings) as server:
        kafka = Kafka(server, f"{HOST}:{port}")
        kafka.start()
        yield kafka


def build_listener_settings(ports: Sequence[int], bind_host: str = HOST) -> dict[str, str]:
    """`ports` are those for clients, for other brokers and for the controller, which is the only voter."""
    port, internal_port, controller_port = ports
    internal_address, controller_address = f"{HOST}:{internal_port}", f"{HOST}:{controller_port}"
    return {
        "listeners": f"PLAINTEXT://{bind_host}:{port},INTERNAL://{internal_address},CONTROLLER://{controller_address}",
        "advertised.listeners": f"PLAINTEXT://{HOST}:{port},INTERNAL://{internal_address}",
        "controller.quorum.voters": f"1@{controller_address}",
    }


def _create_container(settings: Mapping[str, object], port: int) -> Container:
    env = {"KAFKA_" + name.upper().replace(".", "_"): str(value) for name, value in settings.items()}
    return Container(f"apache/kafka:{KAFKA_VERSION}", port, env={**env, "CLUSTER_ID": CLUSTER_ID})


@contextmanager
def create_kafka_process(settings: Mapping[str, object], plugin_sources: Sequence[Path] = ()) -> Iterator[Process]:
    """`plugin_sources` are Java files, which are compiled and added to the broker's class path."""
    if _get_java_version() < MIN_JAVA_VERSION:
        raise ServiceUnavailableError(
            f"the test broker needs Java {MIN_JAVA_VERSION}+ and Maven 3.10: install them or start Docker"
        )
    # Kafka's jars include no logging backend, and without one a broker that fails to start logs nothing.
    classpath = maven.resolve_classpath(f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36")
    with tempfile.TemporaryDirectory(prefix="streamdq-kafka-") as directory:
        if plugin_sources:
            subprocess.run(["javac", "-proc:none", "-cp", classpath, "-d", directory, *plugin_sources], check=True)
            classpath += os.pathsep + directory
        java_command = ["java", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", classpath]
        properties_path = Path(directory, "server.properties")
        settings = {"log.dirs": Path(directory, "data"), **settings}
        settings = {name: value for name, value in settings.items() if value is not None}
        properties_path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        format_command = [*java_command, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format"]
        format_command += ["--cluster-id", CLUSTER_ID, "--config", properties_path]
        subprocess.run(format_command, stdout=subprocess.DEVNULL, check=True)
        with Process([*java_command, "kafka.Kafka", properties_path], Path(directory, "log")) as process:
            yield process


def _get_java_version() -> int:
    """The major version of the Java on the PATH, or 0 if there is none."""
    if not shutil.which("java"):
        return 0
    version_output = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    version_match = re.search(r'version "(\d+)', version_output)
    return int(version_match[1]) if version_match else 0
