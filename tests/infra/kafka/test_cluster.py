"""A leader that does not answer must not look like an empty partition, or a rebuild would skip its claims."""

import pytest
from confluent_kafka import Producer

from streamdq.core.errors import Unavailable
from streamdq.infra.connections import Connections
from streamdq.infra.kafka import cluster as cluster_module
from streamdq.infra.kafka.cluster import Cluster, Topic


def test_offsets_that_time_out_are_an_outage(monkeypatch):
    mock_owner = Producer({"test.mock.num.brokers": 1, "test.mock.broker.rtt": 300, "log_level": 0})
    metadata = mock_owner.list_topics("slow", 60)
    [broker] = metadata.brokers.values()
    cluster = Cluster(Connections(kafka=f"{broker.host}:{broker.port}"))
    with cluster.use_admin_client() as admin:
        admin.list_topics("slow", 60)  # so that only the request for offsets can time out
    monkeypatch.setattr(cluster_module, "TIMEOUT_SECONDS", 0.1)
    topic = Topic("slow", "", len(metadata.topics["slow"].partitions), 1)
    for list_offsets in (cluster.get_start_offsets, cluster.get_end_offsets, cluster.get_max_timestamps):
        with pytest.raises(Unavailable):
            list_offsets(topic)
