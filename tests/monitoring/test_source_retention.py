"""The share of the source's retention that unread records have reached."""

import random

import pytest

from streamdq.infra.connections import Connections
from streamdq.infra.kafka.cluster import Cluster
from streamdq.monitoring import source_retention
from streamdq.monitoring.source_retention import RetentionMeter
from tests.harness import Record
from tests.monitoring.helpers import DAY_MS, get_past_timestamp_ms


@pytest.fixture
def measure_usage(module_environment, monkeypatch):
    """Returns a function that fills a topic, and measures it after its unread range has changed."""
    broker = module_environment.broker
    cluster = Cluster(Connections(kafka=broker.address))
    monkeypatch.setattr(source_retention, "_BASELINE_AGE_SECONDS", 0.001)

    def measure_topic(settings, records, previous_range, unread_range, producer_settings=None):
        broker.create_topic(topic := broker.generate_unique_name(), settings=settings)
        broker.produce_records(topic, records, broker.create_producer(producer_settings))
        meter = RetentionMeter(cluster)
        assert meter.measure_usage(cluster.get_topic(topic), {0: previous_range}) is None
        cluster.get_topic_config(topic)  # lets the baseline age
        return meter.measure_usage(cluster.get_topic(topic), {0: unread_range})

    return measure_topic


def make_records(*ages_days):
    return [Record(b"{}", timestamp=get_past_timestamp_ms(age_days * DAY_MS)) for age_days in ages_days]


@pytest.mark.parametrize(
    ("settings", "ages_days", "expected_ratio"),
    [
        ({}, (9, 6, 1), 0.6),
        ({}, (1, 9, 9), 0.1),  # the record before them delays their deletion
        ({}, (12, 11, 1), 1),
        ({"retention.ms": -1}, (9, 9, 9), 0),
        ({"cleanup.policy": "compact"}, (9, 9, 9), 0),
    ],
)
def test_age_is_measured_as_kafka_applies_it(measure_usage, settings, ages_days, expected_ratio):
    records = make_records(*ages_days)
    for record in records:
        record.key = str(id(record)).encode()
    usage = measure_usage({"retention.ms": 10 * DAY_MS, **settings}, records, range(1, 3), range(1, 3))
    assert usage.ratio == pytest.approx(expected_ratio, abs=0.01)
    assert usage.is_catching_up == (expected_ratio == 0)


def test_a_gate_that_is_clearing_an_old_backlog_is_catching_up(measure_usage):
    usage = measure_usage({"retention.ms": 10 * DAY_MS}, make_records(9, 9, 9), range(3), range(1, 3))
    assert usage.ratio > 0.8 and usage.is_catching_up


def test_an_old_record_that_has_just_arrived_is_not_overdue(measure_usage):
    assert measure_usage({"retention.ms": 10 * DAY_MS}, make_records(9, 9), range(1), range(1, 2)).ratio == 0


@pytest.mark.parametrize(("compression", "expected_ratio"), [("none", 0.8), ("zstd", 0.2)])
def test_size_is_measured_after_compression(measure_usage, compression, expected_ratio):
    rng = random.Random(1)
    records = [Record(rng.randbytes(240) + bytes(750)) for _ in range(4000)]
    usage = measure_usage(
        {"retention.bytes": 5_000_000}, records, range(4000), range(4000), {"compression.type": compression}
    )
    assert expected_ratio <= usage.ratio < 1.3 * expected_ratio
    assert usage.limit == "retention.bytes (5,000,000)"


def test_the_read_part_of_a_record_batch_does_not_inflate_the_size(measure_usage):
    producer_settings = {"batch.size": 1_000_000, "batch.num.messages": 100, "linger.ms": 10_000}
    records, unread_range = [Record(bytes(990))] * 1099, range(99, 1099)
    usage = measure_usage({"retention.bytes": 5_000_000}, records, unread_range, unread_range, producer_settings)
    assert usage.ratio == pytest.approx(0.2, rel=0.15)
