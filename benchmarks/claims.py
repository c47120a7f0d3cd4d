"""A Redis failover and a backfill, each under a steady load: python -m benchmarks.claims"""

import gc
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import batched, islice

import click
import numpy as np
from confluent_kafka import OFFSET_END, Producer, TopicPartition

from benchmarks import report
from benchmarks.implementations import IMPLEMENTATIONS, BenchmarkError
from benchmarks.live_traffic import LiveTraffic
from benchmarks.topics import SOURCE_TOPIC, BenchmarkTopics
from benchmarks.workload import generate_impressions
from tests.services import ServiceUnavailableError, run_kafka
from tests.services.redis_failover import RedisFailover, run_redis_failover

HOUR_MS = 3_600_000
PHASE_SECONDS = 20
BACKFILL_TIMEOUT_SECONDS = 1200


@click.command()
@click.option("--claims", default=10_000_000, show_default=True, help="Records to pass before the failover.")
@click.option("--backfill", default=1_000_000, show_default=True, help="Late records, stamped a day ago.")
@click.option("--rate", default=5000, show_default=True, help="Live records per second.")
@click.option("--backfill-rate", default=5000, show_default=True, help="Late records per second.")
def main(claims: int, backfill: int, rate: int, backfill_rate: int) -> None:
    """Measure the source-to-clean latency of live records during a failover that loses a second, and a backfill."""
    gc.disable()  # a pause in this process would be counted against the gate
    try:
        with run_kafka() as kafka, run_redis_failover("--client-output-buffer-limit", "replica 0 0 0") as redis:
            topics = BenchmarkTopics(kafka.address)
            with (
                topics.create_outputs(redis.sentinel_url) as run_config,
                IMPLEMENTATIONS["streamdq"].run_worker(run_config) as worker,
                topics.open_consumer(run_config.clean) as consumer,
                topics.track_group_progress(f"streamdq.{run_config.gate}") as get_progress,
                ProcessPoolExecutor(1) as pool,
            ):
                send = partial(pool.submit, _send_impressions, kafka.address)
                send(claims, int(time.time() * 1000) - HOUR_MS // 2, None, seed=2).result()
                while get_progress() < claims:
                    worker.check_alive()
                    time.sleep(1)
                partitions = range(topics.partition_count)
                consumer.assign([TopicPartition(run_config.clean, index, OFFSET_END) for index in partitions])
                consumer.poll(2)
                traffic = LiveTraffic(worker, topics.create_producer(linger_ms=10), consumer, rate)
                traffic.run_for(PHASE_SECONDS)
                periods = {"Steady": _run_steady(traffic)}
                periods["Backfill"] = _run_backfill(traffic, redis, send, backfill, backfill_rate)
                claim_count = sum(map(redis.primary.client.hlen, redis.primary.client.keys("*}:0:*")))
                periods["Failover"] = _run_failover(traffic, redis)
                traffic.drain_records()
    except (BenchmarkError, ServiceUnavailableError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{rate:,} live records/s, {backfill:,} late records, {claim_count:,} claims at the failover")
    click.echo(report.describe_machine())
    for name, (start_time, end_time) in periods.items():
        p50, p99, max_ms = np.percentile(traffic.get_latencies_ms(start_time, end_time), [50, 99, 100])
        click.echo(f"{name}, {end_time - start_time:.0f} s: p50 {p50:.0f} ms, p99 {p99:.0f} ms, max {max_ms:.0f} ms")


def _run_steady(traffic: LiveTraffic) -> tuple[float, float]:
    start_time = time.time()
    traffic.run_for(2 * PHASE_SECONDS)
    return start_time, time.time()


def _run_backfill(
    traffic: LiveTraffic, redis: RedisFailover, send: Callable[..., Future[int]], count: int, rate: int
) -> tuple[float, float]:
    """Return the period from the first late record until the last is in the clean topic."""
    start_time, client = time.time(), redis.primary.client
    [state_key] = client.keys("*:state")
    client.hset(state_key, "horizon", int(start_time * 1000) - 2 * HOUR_MS)  # as after hours of evictions
    future = send(count, int(start_time * 1000) - 24 * HOUR_MS, rate, seed=3)

    def is_resolved() -> bool:
        if time.time() > start_time + BACKFILL_TIMEOUT_SECONDS:
            raise BenchmarkError(f"only {traffic.older_count:,} late records reached clean")
        return future.done() and traffic.older_count >= future.result()

    traffic.run_until(is_resolved)
    return start_time, time.time()


def _run_failover(traffic: LiveTraffic, redis: RedisFailover) -> tuple[float, float]:
    """The maximum latency in the returned period includes Sentinel's promotion of the replica."""

    def fail_over() -> None:
        redis.pause_replication()
        time.sleep(1)
        redis.primary.stop()
        redis.promote_replica()

    start_time = time.time()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(fail_over)
        traffic.run_until(future.done)
        future.result()
    traffic.run_for(PHASE_SECONDS)
    return start_time, time.time()


def _send_impressions(kafka: str, count: int, start_ms: int, rate: int | None, seed: int) -> int:
    """Send at most `rate` records per second, and return how many are valid."""
    producer = Producer({"bootstrap.servers": kafka, "enable.idempotence": True, "compression.type": "lz4"})
    start_time, valid_count = time.monotonic(), 0
    for index, records in enumerate(
        batched(islice(generate_impressions(start_ms, 10_000, seed=seed), count), 100, strict=False)
    ):
        for record in records:
            record.send(producer, SOURCE_TOPIC)
            valid_count += record.violated_rule is None
        if rate:
            time.sleep(max(start_time + 100 * index / rate - time.monotonic(), 0))
    producer.flush()
    return valid_count


if __name__ == "__main__":
    main()
