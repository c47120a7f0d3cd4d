import json
import random
from collections import Counter

import pytest

from tests.conftest import skip_if_unavailable
from tests.harness import Record, get_now_ms, wait_until
from tests.monitoring.helpers import (
    HIGH_PRICE_MONITOR,
    MINUTE_MS,
    build_rules,
    get_past_timestamp_ms,
    get_watermark_ms,
    send_continuously,
    wait_for_watermark,
)
from tests.services.alertmanager import run_alertmanager
from tests.services.smtp import run_smtp_server
from tests.services.webhook import run_webhook

# No record leaves this window during the test, so its worst measurement is the total.
TOTAL_COUNT_MONITOR = "{measure: count, by: shop, window: 10m, every: 1s, max: 0}"


@pytest.mark.slow
def test_three_workers_with_failover_match_one_workers_counts_and_alert_once(alerting):
    environment = alerting.environment
    rng = random.Random(1)
    price = 1

    def make_records():
        return [Record({"shop": rng.choice("abc"), "price": price}, partition=index % 6) for index in range(30)]

    with (
        run_smtp_server() as mailbox,
        run_webhook() as alertmanager_receiver,
        skip_if_unavailable(run_alertmanager(alertmanager_receiver.url)) as alertmanager,
    ):
        sinks = [
            alerting.sink,
            environment.create_sink("apprise", url=mailbox.url),
            environment.create_sink("alertmanager", urls=[alertmanager.url]),
        ]
        shared_rules = build_rules(high_price=HIGH_PRICE_MONITOR, total=TOTAL_COUNT_MONITOR)
        shared_gate = environment.create_gate(shared_rules, partition_count=6, notify=sinks)
        reference_rules = build_rules(total=TOTAL_COUNT_MONITOR)
        reference_gate = environment.create_gate(reference_rules, partition_count=0, source=shared_gate.source)
        # This record precedes the 10m window, so that every later window is complete.
        shared_gate.send([Record({"shop": "initial"}, timestamp=get_past_timestamp_ms(11 * MINUTE_MS))])
        alerting.run_command(f"silence {shared_gate.topology_path} total --for 1h --reason 'used only as a counter'")
        workers = [environment.start_worker(shared_gate) for _ in range(3)]
        reference_worker = environment.start_worker(reference_gate)

        def get_delivery_counts():
            deliveries = alerting.get_alerts(shared_gate), mailbox.messages, alertmanager_receiver.accepted_payloads
            return map(len, deliveries)

        def find_leader():
            return next((worker for worker in workers if get_watermark_ms(shared_gate, worker)), None)

        def is_assignment_balanced():
            return all(worker.get_metric("streamdq_assigned_partitions") == 2 for worker in workers)

        wait_until(is_assignment_balanced, "every worker has 2 partitions")
        with send_continuously(environment, shared_gate, make_records) as sent_records:
            price = 500
            wait_until(lambda: min(get_delivery_counts()) >= 1, "every receiver has the alert")
            # Let the leader record the deliveries: one that is unrecorded at the kill may be repeated.
            wait_for_watermark(get_now_ms(), shared_gate, *workers)
            wait_until(find_leader, "a worker is the leader").kill_process()
            workers.append(environment.start_worker(shared_gate))
            wait_for_watermark(get_now_ms(), shared_gate, *workers)
            assert wait_until(find_leader, "a worker is the leader").stop() == 0
            price = 1
            wait_until(lambda: min(get_delivery_counts()) >= 2, "every receiver has the recovery")

        expected_counts = Counter(json.loads(record.value)["shop"] for record in sent_records)
        for gate, gate_workers in ((shared_gate, workers), (reference_gate, [reference_worker])):
            wait_for_watermark(get_now_ms() + 1000, gate, *gate_workers)
        for worker in [reference_worker, *workers]:
            worker.terminate_process()  # shutdown stores the worst value of each open incident
        for gate in (shared_gate, reference_gate):
            counts = {incident["group"]: incident["worst"] for incident in alerting.get_incidents(gate, "total")}
            assert {shop: counts[shop] for shop in "abc"} == expected_counts
        assert len(alerting.get_incidents(shared_gate, "high_price")) == 1
        assert alerting.get_alert_statuses(shared_gate) == ["firing", "resolved"]
        assert [payload["status"] for payload in alertmanager_receiver.accepted_payloads] == ["firing", "resolved"]
        assert [message["Subject"].split(":")[0] for message in mailbox.messages] == ["Firing", "Recovered"]
