import gc
from contextlib import closing

import msgspec

from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from tests.harness.broker import Broker
from tests.sinks.alerts import FIRING_ALERT, RESOLVED_ALERT


def test_alerts_reach_a_new_topic_in_order(sink_factory, kafka):
    with closing(Broker(kafka)) as broker:
        topic = broker.generate_unique_name()
        for alert in (FIRING_ALERT, RESOLVED_ALERT):
            sink_factory("kafka", topic=topic).send(alert, Connections(kafka))
        records = broker.read(topic)
    assert [msgspec.json.decode(record.value, type=Alert) for record in records] == [FIRING_ALERT, RESOLVED_ALERT]
    assert {record.key for record in records} == {b"ads/rejects"}


def test_deliveries_leak_no_connections(sink_factory, kafka):
    def count_cluster_objects():
        return sum(type(instance) is Cluster for instance in gc.get_objects())

    with closing(Broker(kafka)) as broker:
        alert_sink = sink_factory("kafka", topic=broker.generate_unique_name())
    gc.disable()  # a worker rarely runs the cyclic garbage collector
    try:
        alert_sink.send(FIRING_ALERT, Connections(kafka))
        initial_count = count_cluster_objects()
        alert_sink.send(RESOLVED_ALERT, Connections(kafka))
        assert count_cluster_objects() == initial_count
    finally:
        gc.enable()
