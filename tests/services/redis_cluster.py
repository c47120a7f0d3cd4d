"""Three Redis primaries that share the slots, with TLS and a password. Always local processes."""

import tempfile
import time
from contextlib import ExitStack, contextmanager

import redis

from tests.services.redis import Redis, create_redis_process
from tests.services.server import HOST, find_free_ports
from tests.services.tls import write_certificates

PASSWORD = "redis-horse-battery"
_SLOT_COUNT = 16384


class SecuredRedis(Redis):
    def __init__(self, process, port, ca_path):
        self.port, self.ca_path = port, ca_path
        super().__init__(process, self.build_url("default", PASSWORD))
        self.client = redis.Redis.from_url(self.url)

    def build_url(self, user, password):
        return f"rediss://{user}:{password}@{HOST}:{self.port}?ssl_ca_certs={self.ca_path}"

    def run(self, *command):
        return self.client.execute_command(*command)


class RedisCluster:
    def __init__(self, nodes):
        self.nodes = nodes

    def wait_until_healthy(self):
        while not all(b"cluster_state:ok" in node.run("CLUSTER", "INFO") for node in self.nodes):
            time.sleep(0.05)

    def find_node_and_slot(self, pattern):
        """Return the first node that has a key matching `pattern`, and that key's slot."""
        node, key = next((node, keys[0]) for node in self.nodes if (keys := node.client.keys(pattern)))
        return node, node.run("CLUSTER", "KEYSLOT", key)

    @contextmanager
    def migrate_slot(self, pattern):
        """Move the slot of the keys matching `pattern` to another node. Inside the block, only one key has moved."""
        source, slot = self.find_node_and_slot(pattern)
        target = self.nodes[self.nodes.index(source) - 1]
        source_id, target_id = (node.run("CLUSTER", "MYID") for node in (source, target))

        def migrate_keys(key_count):
            if keys := source.run("CLUSTER", "GETKEYSINSLOT", slot, key_count):
                source.client.migrate(HOST, target.port, keys, 0, 30_000, auth=PASSWORD)

        target.run("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        source.run("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        migrate_keys(1)
        yield
        migrate_keys(1000)
        for node in (target, source, self.nodes[self.nodes.index(source) - 2]):
            node.run("CLUSTER", "SETSLOT", slot, "NODE", target_id)


@contextmanager
def run_secured_redis(*options):
    """A standalone server with TLS and a password."""
    with (
        tempfile.TemporaryDirectory(prefix="streamdq-tls-") as directory,
        _run_node(write_certificates(directory), *find_free_ports(1), *options) as node,
    ):
        yield node


@contextmanager
def run_redis_cluster(*options):
    """`options` are for each node's command line."""
    ports = find_free_ports(6)
    with tempfile.TemporaryDirectory(prefix="streamdq-tls-") as directory, ExitStack() as exit_stack:
        certificates, nodes = write_certificates(directory), []
        for node_index, (port, bus_port) in enumerate(zip(ports[:3], ports[3:], strict=True)):
            cluster_options = ["--cluster-enabled", "yes", "--cluster-port", bus_port, "--tls-cluster", "yes"]
            nodes.append(node := exit_stack.enter_context(_run_node(certificates, port, *cluster_options, *options)))
            node.run("CLUSTER", "SET-CONFIG-EPOCH", node_index + 1)
            node.run("CLUSTER", "ADDSLOTSRANGE", node_index * _SLOT_COUNT // 3, (node_index + 1) * _SLOT_COUNT // 3 - 1)
            for peer_index in range(node_index):
                node.run("CLUSTER", "MEET", HOST, ports[peer_index], ports[3 + peer_index])
        cluster = RedisCluster(nodes)
        cluster.wait_until_healthy()
        yield cluster


@contextmanager
def _run_node(certificates, port, *options):
    command = ["redis-server", "--port", 0, "--tls-port", port, "--save", "", "--requirepass", PASSWORD]
    command += ["--tls-cert-file", certificates.server_pem_path, "--tls-key-file", certificates.server_pem_path]
    command += ["--tls-ca-cert-file", certificates.ca_path, "--tls-auth-clients", "no", *options]
    with create_redis_process(list(map(str, command))) as process:
        node = SecuredRedis(process, port, certificates.ca_path)
        node.start()
        yield node
