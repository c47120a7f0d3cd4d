from decimal import Decimal
from uuid import uuid4

from tests.formats.support import ROOT
from tests.harness import Record, get_now_ms, wait_until


def build_click(**fields):
    times = {"served_at": get_now_ms() - 1000, "clicked_at": get_now_ms()}
    return {"click_id": str(uuid4()), "impression_id": str(uuid4()), "currency": "USD", **times, **fields}


def test_the_example_avro_gate_waits_for_the_registry_and_then_routes_every_record(environment, registry):
    schema = (ROOT / "rules/ad-click.avsc").read_text()
    old_serializer = registry.create_avro_serializer(schema)
    new_serializer = registry.create_avro_serializer(schema.replace('"USD"', '"JPY", "USD"'))
    valid_values = [old_serializer(build_click(cost=Decimal("12.34"))), new_serializer(build_click()), None]
    invalid_cases = [
        (new_serializer(build_click(currency="JPY", cost=Decimal(51))), ["cost.max", "currency.one_of"]),
        (old_serializer(build_click(clicked_at=2**63 - 1)), ["clicked_at.type"]),
        (valid_values[0], ["click_id.unique_within"]),
        (old_serializer(build_click()) + b"x", ["decode"]),
        (b"\0\0\0\0\x63", ["decode"]),
        (b"{}", ["decode"]),
    ]
    gate = environment.create_gate((ROOT / "rules/ad-clicks.yaml").read_text(), format="avro")
    registry.stop()
    sent_records = gate.send([Record(value) for value in [*valid_values, *(value for value, _ in invalid_cases)]])
    worker = environment.start_worker(gate, STREAMDQ_REGISTRY=registry.url)

    wait_until(lambda: worker.get_metric("streamdq_waiting", gate, dependency="registry"), "streamdq_waiting is set")
    registry.status = 503
    registry.start()
    wait_until(lambda: "HTTP status 503" in worker.get("/readyz")[1], "/readyz reports HTTP status 503")
    assert gate.read_clean() == gate.read_quarantine() == []

    registry.status = None
    gate.wait_until_drained()
    assert [record.content for record in gate.read_clean()] == [record.content for record in sent_records[:3]]
    assert [(record.value, record.rules) for record in gate.read_quarantine()] == invalid_cases
