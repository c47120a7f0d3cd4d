"""The time from a fault to the webhook, on a monitor that is evaluated every second: python -m benchmarks.alerting"""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import click
import orjson
from confluent_kafka import Producer

from benchmarks import report
from benchmarks.implementations import BenchmarkError, Implementation, Worker, build_streamdq_command
from benchmarks.throughput import STALL_TIMEOUT_SECONDS
from benchmarks.topics import SOURCE_TOPIC, BenchmarkTopics
from benchmarks.workload import generate_impressions
from tests.services import ServiceUnavailableError, run_kafka, run_redis
from tests.services.webhook import Webhook, run_webhook

# One record with this price crosses the threshold. No generated record comes near it.
FAULTY_PRICE = 5000
MONITORS = {
    "max_price": {"measure": "max", "field": "price", "window": "1s", "every": "1s", "max": 1000, "recover_after": "0s"}
}


class LoadGenerator:
    """Steady traffic, sent while the benchmark waits."""

    def __init__(self, producer: Producer, worker: Worker, records_per_second: int) -> None:
        self._producer, self._worker = producer, worker
        self._records = generate_impressions(int(time.time() * 1000), records_per_second)

    def send_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STALL_TIMEOUT_SECONDS
        while not condition():
            self._worker.check_alive()
            if time.monotonic() > deadline:
                raise BenchmarkError("the webhook was not called")
            record = next(self._records)
            time.sleep(max(record.timestamp / 1000 - time.time(), 0))
            record.send(self._producer, SOURCE_TOPIC)
            self._producer.poll(0)

    def inject_fault(self) -> None:
        event = {"served_at": int(time.time() * 1000), "price": FAULTY_PRICE}
        self._producer.produce(SOURCE_TOPIC, orjson.dumps(event))


@click.command()
@click.option("--rate", default=1000, show_default=True, type=click.IntRange(100), help="Records per second.")
@click.option("--faults", default=10, show_default=True, type=click.IntRange(1))
def main(rate: int, faults: int) -> None:
    """Measure the time from sending the record that crosses a threshold until the webhook has the alert."""
    try:
        with run_kafka() as kafka, run_redis() as redis, run_webhook() as webhook:
            topics = BenchmarkTopics(kafka.address)
            build_command = partial(build_streamdq_command, monitors=MONITORS, webhook_url=webhook.url)
            implementation = Implementation("streamdq", build_command)
            with topics.create_outputs(redis.url) as run_config, implementation.run_worker(run_config) as worker:
                load_generator = LoadGenerator(topics.create_producer(linger_ms=2), worker, rate)
                # The first delay includes the worker's startup, so it is discarded.
                _, *delays = _measure_alert_delays(load_generator, webhook, faults + 1)
    except (BenchmarkError, ServiceUnavailableError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{faults} faults among {rate:,} records/s\n{report.describe_machine()}")
    click.echo(f"Fault to webhook: min {min(delays):.2f} s, median {median(delays):.2f} s, max {max(delays):.2f} s")


def _measure_alert_delays(load_generator: LoadGenerator, webhook: Webhook, fault_count: int) -> Iterator[float]:
    for _ in range(fault_count):
        # At a random time between two evaluations, after the first complete window.
        fault_time, request_count = time.time() + 1 + random.random(), len(webhook.requests)
        load_generator.send_until(lambda fault_time=fault_time: time.time() > fault_time)
        send_time = time.monotonic()
        load_generator.inject_fault()
        load_generator.send_until(lambda request_count=request_count: len(webhook.requests) > request_count)
        yield time.monotonic() - send_time
        load_generator.send_until(lambda request_count=request_count: len(webhook.requests) > request_count + 1)
        if [alert["status"] for alert in webhook.accepted_payloads[request_count:]] != ["firing", "resolved"]:
            raise BenchmarkError("a fault did not give one alert and one recovery")


if __name__ == "__main__":
    main()
