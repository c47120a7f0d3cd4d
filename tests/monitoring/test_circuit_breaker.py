from tests.harness import Record, get_now_ms, wait_until
from tests.monitoring.helpers import (
    MINUTE_MS,
    SECOND_MS,
    build_rules,
    get_past_timestamp_ms,
    parse_timestamp_ms,
    send_continuously,
)

BREAKER_MONITOR = "{measure: fail_rate, window: 3s, max: 50%, on_break: pause}"


def test_a_circuit_breaker_pauses_every_worker_and_is_suppressed_for_a_window_after_resume(alerting):
    environment = alerting.environment
    gate = alerting.create_gate(build_rules(breaker=BREAKER_MONITOR), partition_count=2)
    gate.send([Record({"price": 1}, timestamp=get_past_timestamp_ms(MINUTE_MS))])
    workers = [environment.start_worker(gate), environment.start_worker(gate)]

    def wait_for_metric_on_all_workers(metric, value):
        wait_until(lambda: all(worker.get_metric(metric, gate) == value for worker in workers), f"{metric} is {value}")

    def make_invalid_records():
        return [Record({"price": -1}, partition=partition) for partition in range(2)]

    wait_for_metric_on_all_workers("streamdq_assigned_partitions", 1)
    alerting.run_command(f"silence {gate.topology_path} --for 1h --reason maintenance")
    gate.send(make_invalid_records())
    wait_for_metric_on_all_workers("streamdq_paused", 1)
    # The pause stops the watermark, but the alert must still be sent when the silence ends.
    assert not alerting.get_alerts(gate)
    alerting.run_command(f"silence {gate.topology_path} --for 0s --reason done")
    assert alerting.wait_for_alerts(gate)[0]["paused"]

    with send_continuously(environment, gate, make_invalid_records) as sent_records:
        assert workers.pop().stop() == 0
        workers.append(environment.start_worker(gate).wait_until_ready())
        wait_for_metric_on_all_workers("streamdq_assigned_partitions", 1)
        wait_for_metric_on_all_workers("streamdq_paused", 1)
        assert len(gate.read_quarantine()) == 2

        resumed_at_ms = get_now_ms()
        alerting.run_command(f"resume {gate.name} --reason 'fix deployed' --by ana")
        wait_until(lambda: len(alerting.get_actions(gate)) == 5, "the breaker has tripped again")
    _, first_pause, _, resume, second_pause = alerting.get_actions(gate)
    actors = [action["by"] for action in (first_pause, resume, second_pause)]
    assert actors == ["monitor breaker", "ana", "monitor breaker"]
    assert parse_timestamp_ms(second_pause["at"]) >= resumed_at_ms + 3 * SECOND_MS
    assert alerting.get_alert_statuses(gate) == ["firing"]

    alerting.run_command(f"resume {gate.name} --reason 'the source is stopped'")
    gate.wait_until_drained()
    assert len(gate.read_quarantine()) == 2 + len(sent_records)
