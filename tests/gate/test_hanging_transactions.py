import pytest

from streamdq.core.errors import Unavailable
from streamdq.gate import hanging_transactions
from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from tests.harness import wait_until


def test_a_transaction_that_stays_open_is_reported_until_it_ends(environment, monkeypatch):
    monkeypatch.setattr(hanging_transactions, "_POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(hanging_transactions, "_HANGING_THRESHOLD_SECONDS", 0)
    topic = environment.broker.generate_unique_name()
    environment.broker.create_topic(topic, 2)
    cluster = Cluster(Connections(kafka=environment.broker.address))
    detector = hanging_transactions.HangingTransactionDetector(cluster, [topic])
    producer = environment.broker.create_producer({"transactional.id": topic})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(topic, b"open", partition=1)
    producer.flush()
    detector.check_transactions()  # one poll cannot distinguish a hanging transaction from an active one
    with pytest.raises(Unavailable, match=f"readers of {topic} at offset 0 of partition 1"):
        detector.check_transactions()
    producer.commit_transaction()
    wait_until(
        lambda: [message for batch in environment.broker.iter_batches(topic) for message in batch],
        "the committed record is readable",
    )
    detector.check_transactions()
