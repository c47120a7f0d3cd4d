"""A worker of the current code takes over a running gate from a worker of release 0.1.0.

The file name keeps it out of the default collection. `make upgrade` runs it.
"""

import json
import subprocess
import sys
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from itertools import chain, count, islice, product

import pytest

from tests.golden.broker import Broker, KafkaRecord, generate_gate_name
from tests.golden.support import REPOSITORY, Installation, serve_webhook, wait_until, write_yaml
from tests.golden.workspace import write_topology

pytestmark = [pytest.mark.services, pytest.mark.timeout(900)]
RELEASE_COMMIT = "9ea5b17"
UV = REPOSITORY / ".venv-uv/bin/uv"
PARTITION_COUNT = 4
RULES = {
    "fields": {
        "id": {"type": "string", "required": True, "unique_within": "1h"},
        "price": {"type": "number"},
        "currency": {"one_of": ["USD"]},
    },
    "monitors": {"top_price": {"measure": "max", "field": "price", "window": "2s", "max": 100, "recover_after": "2s"}},
}


@pytest.fixture
def release_python(pytestconfig):
    """The interpreter of a virtual environment with the release installed. It stays in pytest's cache."""
    directory = pytestconfig.cache.mkdir(f"release-{RELEASE_COMMIT}")
    source, environment, marker = directory / "source", directory / "venv", directory / "ready"
    python = environment / "bin/python"
    if not (marker.exists() and python.exists()):
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY)
        with tarfile.open(fileobj=BytesIO(archive)) as tar:
            tar.extractall(source, filter="data")
        subprocess.check_call([UV, "venv", "--quiet", "--clear", "--python", sys.executable, environment])
        install = [UV, "pip", "install", "--quiet", "--python", python, "--constraint", "constraints.txt", "."]
        subprocess.check_call(install, cwd=source)
        marker.touch()
    return python


class OrderProducer:
    """Produces orders with unique ids to every partition, from a thread. One in five has an invalid `currency`."""

    def __init__(self, kafka, topic):
        self._broker, self._topic = Broker(kafka), topic
        self._stop_event, self._pool = threading.Event(), ThreadPoolExecutor(1)
        self.price = 500

    def __enter__(self):
        self._future = self._pool.submit(self._produce_orders)
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self._stop_event.set()
        self._pool.shutdown()
        self._future.result()

    def _produce_orders(self):
        indices = count()
        while not self._stop_event.wait(0.1):
            records = []
            for index in islice(indices, 20):
                order = {"id": f"o{index}", "price": self.price, "currency": "USD" if index % 5 else "usd"}
                records.append(KafkaRecord(json.dumps(order).encode(), partition=index % PARTITION_COUNT))
            self._broker.produce_records(self._topic, records)


def count_values(records):
    return Counter(record.value for record in records)


def get_failed_rules(record):
    return [violation["rule"] for violation in json.loads(dict(record.headers)["streamdq.violations"])]


def test_the_current_code_takes_over_from_the_release(kafka, redis_server, release_python, tmp_path):
    gate, broker = generate_gate_name(), Broker(kafka)
    source, clean, quarantine = (f"{gate}.{role}" for role in ("source", "clean", "quarantine"))
    variables = {"STREAMDQ_KAFKA": kafka, "STREAMDQ_REDIS": redis_server.url}
    release, current = Installation(tmp_path, release_python, **variables), Installation(tmp_path, **variables)
    broker.create_topic(source, partition_count=PARTITION_COUNT)
    write_yaml(tmp_path / "rules.yaml", RULES)
    write_topology(tmp_path / "gate.yaml", gate, rules="rules.yaml", notify=["webhook.yaml"])

    def count_shared_outputs():
        return sum(b"shared" in record.value for record in chain(*broker.read_topics(clean, quarantine).values()))

    with serve_webhook() as (url, requests):
        write_yaml(tmp_path / "webhook.yaml", {"type": "webhook", "url": url})
        with release.start_worker("gate.yaml") as old_worker, OrderProducer(kafka, source) as producer:
            wait_until(lambda: requests, "the old worker sends an alert")
            [incident] = release.run_json("incidents", gate)["incidents"]
            old_clean_records = broker.read_topic(clean)
            old_quarantined_records = broker.read_topic(quarantine)
            assert old_clean_records and old_quarantined_records

            with current.start_worker("gate.yaml") as new_worker:
                wait_until(lambda: new_worker.get_metric("streamdq_records_total"), "both workers process records")
                # The new worker's first epoch can restart the old worker's session.
                wait_until(
                    lambda: old_worker.get_metric("streamdq_assigned_partitions"), "the old worker has partitions"
                )
                assert old_worker.get_metric("streamdq_claim_rebuilds_total") == 1  # the initial build
                # Every partition gets each of these ids, so the two versions must share their claims.
                shared_values = [json.dumps({"id": f"shared{index}"}).encode() for index in range(50)]
                copies = product(shared_values, range(PARTITION_COUNT))
                broker.produce_records(source, [KafkaRecord(value, partition=index) for value, index in copies])
                wait_until(lambda: count_shared_outputs() == 50 * PARTITION_COUNT, "both workers route the copies")
                old_worker.stop()

                # Only the monitor leader exports this metric, and it is NaN until the first evaluation.
                wait_until(lambda: new_worker.get_metric("streamdq_monitor_worst") == 500, "the new worker evaluates")
                [continued] = current.run_json("incidents", gate)["incidents"]
                assert (continued["opened_at"], continued["closed_at"]) == (incident["opened_at"], None)
                assert len(requests) == 1

                producer.price = 1
                wait_until(lambda: len(requests) > 1, "the new worker sends the recovery")
                producer.stop()
                old_ids = [json.loads(record.value)["id"] for record in old_clean_records[:10]]
                duplicates = [KafkaRecord(json.dumps({"id": order_id}).encode()) for order_id in old_ids]
                broker.produce_records(source, duplicates)
                source_records = broker.read_topic(source)

                def read_outputs_if_complete():
                    topics = broker.read_topics(clean, quarantine)
                    return sum(map(len, topics.values())) >= len(source_records) and topics

                outputs = wait_until(read_outputs_if_complete, "every source record is processed")
                assert not new_worker.get_metric("streamdq_claim_rebuilds_total")
                summary = current.run_json("quarantine", "summary", "gate.yaml")
                current.run_json("quarantine", "export", "gate.yaml", "--output", "export.jsonl")
                fix = ("--rule", "currency.one_of", "--fix", "currency = upper(currency)", "--by", "ada")
                replay = current.run_json("replay", "gate.yaml", *fix)
                new_worker.stop()

    assert count_values(outputs[clean] + outputs[quarantine]) == count_values(source_records)
    rejected_duplicates = [record for record in outputs[quarantine] if get_failed_rules(record) == ["id.unique_within"]]
    assert count_values(rejected_duplicates) == count_values(duplicates) + Counter(
        shared_values * (PARTITION_COUNT - 1)
    )

    origins = [dict(record.headers)["streamdq.origin"].decode() for record in outputs[quarantine]]
    exported = map(json.loads, (tmp_path / "export.jsonl").read_text().splitlines())
    assert summary["open"] == len(origins)
    assert sorted("{origin}:{partition}:{offset}".format(**record) for record in exported) == sorted(origins)
    assert (replay["released"], replay["still_failing"]) == (len(origins) - len(rejected_duplicates), 0)
    clean_ids = [json.loads(record.value)["id"] for record in broker.read_topic(clean)]
    assert sorted(clean_ids) == sorted({json.loads(record.value)["id"] for record in source_records})
    assert current.run_json("audit", "gate.yaml")["findings"] == []

    alerts = [body for _, body in requests]
    assert [(alert["id"], alert["status"]) for alert in alerts] == [
        (alerts[0]["id"], "firing"),
        (alerts[0]["id"], "resolved"),
    ]
    [resolved] = current.run_json("incidents", gate)["incidents"]
    assert resolved["opened_at"] == incident["opened_at"]
    assert resolved["closed_at"] is not None
