"""Runs one gate through every feature that stores data, and captures what it stored."""

import base64
import json
import re

import msgspec
import redis

from tests.golden.broker import Broker, KafkaRecord, generate_gate_name
from tests.golden.support import (
    OPERATOR_TOKEN,
    Installation,
    describe_result,
    describe_structure,
    get_time_ms,
    normalize_schema,
    serve_webhook,
    wait_until,
)
from tests.golden.workspace import copy_data, write_orders_topology

GATE_PLACEHOLDER = "golden-GATENAME"  # as long as a generated name
MINUTE_MS = 60_000
SHARED_TOPICS = [f"streamdq.{name}" for name in ("control", "incidents", "status", "activity", "runs")]
SUMMARIES_TOPIC, STATE_TOPIC = f"streamdq.summaries.{GATE_PLACEHOLDER}", f"streamdq.state.{GATE_PLACEHOLDER}"


def create_order(order_id, timestamp_ms, **fields):
    order = {"id": order_id, "latency": 10, "quantity": 1, "active": True, "at": timestamp_ms, "extra": 1} | fields
    return KafkaRecord(json.dumps(order).encode(), order_id.encode(), [("via", b"app")], timestamp_ms)


def create_backlog():
    """Returns 40 minutes of orders, with a resolved `latency` anomaly and an ongoing `top_price` breach."""
    start_ms = (get_time_ms() // MINUTE_MS - 41) * MINUTE_MS
    orders = [
        create_order(f"o{index}", start_ms + index * MINUTE_MS, latency=30 if index == 28 else 10 + index % 3, price=1)
        for index in range(40)
    ]
    last_ms = orders[-1].timestamp_ms
    return [
        *orders,
        create_order("expensive", last_ms, price=500, currency="USD", day="2026-01-01"),
        create_order("released", last_ms, currency="usd"),
        create_order("open", last_ms, currency="Usd"),
        create_order("discarded", last_ms, price=-1),
        create_order("o39", last_ms),
        KafkaRecord(b"\xff", timestamp_ms=last_ms),
    ]


def run_scenario(directory, kafka, redis_url):
    """Returns what the commands and the worker showed, and under `stored` what they wrote."""
    gate, broker = generate_gate_name(), Broker(kafka)
    copy_data(directory)
    (directory / "kafka.properties").write_text(f"bootstrap.servers={kafka}\n")
    installation = Installation(directory, STREAMDQ_KAFKA_CONFIG="kafka.properties", STREAMDQ_REDIS=redis_url)
    broker.create_topic(f"{gate}.source")
    broker.produce_records(f"{gate}.source", create_backlog())
    # The failing sink keeps its alerts in the checkpoint.
    with serve_webhook(failing_path="/secondary") as (url, requests):
        write_orders_topology(directory, gate, url)

        def get_alerts():
            return [body for path, body in requests if path == "/primary"]

        with installation.start_worker("gate.yaml") as worker:
            wait_until(lambda: "top_price" in {alert["monitor"] for alert in get_alerts()}, "top_price fires")
            event = worker.fetch_json(f"/v1/gates/{gate}/events?key=k&header=via:app", {"id": "new", "price": -1})
            worker.fetch_json(f"/v1/gates/{gate}/events/{event['id']}?wait=60")
            results = run_gate_commands(installation)
            action = {"kind": "silence", "subject": "delay", "for": "1s", "by": "ada", "reason": "test"}
            worker.fetch_json(f"/v1/gates/{gate}/actions", action, OPERATOR_TOKEN)
            wait_until(lambda: any(alert["incidents"][0]["check"] for alert in get_alerts()), "the check fires")
            wait_until(lambda: worker.get_metric("streamdq_quarantine_open") == 3, "3 quarantined records are open")
            metrics, openapi = describe_metrics(worker), describe_openapi(worker, gate)
            worker.stop()
    # With no worker, this request stays in the summaries topic.
    results |= installation.run_commands(["trigger gate.yaml yearly --by ada --json"])
    stored = capture_stored_data(broker, redis_url, gate)
    stored["export"] = (directory / "export.jsonl").read_text()
    stored["alerts"] = get_alerts()
    # A clean record with no source record makes the audit report a finding.
    broker.produce_records(f"{gate}.clean", [create_order("unexplained", get_time_ms() - 2 * MINUTE_MS)])
    results |= installation.run_commands(["audit gate.yaml --json"])
    return {
        "service_output": {command: describe_result(result) for command, result in results.items()},
        "metrics": metrics,
        "openapi": openapi,
        "stored": json.loads(json.dumps(stored).replace(gate, GATE_PLACEHOLDER)),
    }


def run_gate_commands(installation):
    operator = "--by ada --reason test"
    stages = [
        [
            f"replay gate.yaml --where id='released' --fix currency=upper(currency) {operator} --json",
            "trigger gate.yaml manual --wait 2m --by ada --json",
            f"override gate.yaml tags.type --for 1s {operator}",
        ],
        [
            f"quarantine discard gate.yaml --rule price.min {operator} --json",
            "replay gate.yaml --dry-run --json",
            "doctor gate.yaml --json",
        ],
        [
            "quarantine summary gate.yaml --by currency --json",
            "quarantine show gate.yaml --json",
            "quarantine export gate.yaml --output export.jsonl --json",
            "incidents gate.yaml --json",
            "runs gate.yaml --json",
            f"pause gate.yaml {operator}",
        ],
        [f"resume gate.yaml {operator}", "actions gate.yaml --json"],
    ]
    results = {}
    for commands in stages:
        results |= installation.run_commands(commands)
    errors = {command: result.stderr for command, result in results.items() if result.returncode not in (0, 1)}
    assert not errors
    return results


def describe_metrics(worker):
    return {
        family.name: {
            "type": family.type,
            "labels": sorted({label for sample in family.samples for label in sample.labels}),
        }
        for family in worker.fetch_metric_families()
        if not family.name.endswith("_created")
    }


def describe_openapi(worker, gate):
    document = json.loads(json.dumps(worker.fetch_json("/openapi.json")).replace(gate, GATE_PLACEHOLDER))
    pinned = {
        "openapi": document["openapi"],
        "paths": document["paths"],
        "securitySchemes": document["components"]["securitySchemes"],
    }
    return normalize_schema(pinned, document)


def encode_bytes(data, gate):
    """Returns `data` as text if it is printable, and otherwise as {"base64": ...}."""
    if data is None:
        return None
    data = data.replace(gate.encode(), GATE_PLACEHOLDER.encode())
    if data.isascii() and data.decode().isprintable():
        return data.decode()
    return {"base64": base64.b64encode(data).decode()}


def decode_bytes(encoded):
    if isinstance(encoded, dict):
        return base64.b64decode(encoded["base64"])
    return None if encoded is None else encoded.encode()


def get_service_ids(broker, redis_client, gate):
    """Returns the ids that stored data refers to, and that differ between deployments."""
    topic_ids = {role: broker.get_topic_id(f"{gate}.{role}") for role in ("source", "clean", "quarantine")}
    return topic_ids | {"cluster": broker.get_cluster_id(), "redis": redis_client.info("server")["run_id"]}


def capture_stored_data(broker, redis_url, gate):
    topics = {}
    gate_topics = [name for name in broker.list_topics() if gate in name]
    for name, records in broker.read_topics(*gate_topics, *SHARED_TOPICS).items():
        if name in SHARED_TOPICS:
            records = [record for record in records if (record.key or b"").startswith(gate.encode())]
        config = broker.get_topic_config(name)
        if "compact" in config.get("cleanup.policy", ""):
            records = [record for record in {record.key: record for record in records}.values() if record.value]
        topics[name] = {"config": config, "records": [encode_record(record, gate) for record in records]}
    with redis.Redis.from_url(redis_url) as client:
        ids = get_service_ids(broker, client, gate)
        hashes = {
            key.decode(): [[encode_bytes(part, gate) for part in item] for item in sorted(client.hgetall(key).items())]
            for key in client.scan_iter(_type="hash")
        }
        sorted_sets = {
            key.decode(): [member.decode() for member in client.zrange(key, 0, -1)]
            for key in client.scan_iter(_type="zset")
        }
        assert len(hashes) + len(sorted_sets) == client.dbsize(), "Redis has a key that is no hash or sorted set"
    groups = {f"streamdq.{gate}": f"{gate}.source", f"streamdq.{gate}:monitors": f"streamdq.summaries.{gate}"}
    offsets = {group: [topic, broker.get_committed_offset(group, topic)] for group, topic in groups.items()}
    return {
        "captured_at_ms": get_time_ms(),
        "ids": ids,
        "topics": topics,
        "offsets": offsets,
        "redis_hashes": hashes,
        "redis_sorted_sets": sorted_sets,
    }


def encode_record(record, gate):
    return {
        "offset": record.offset,
        "timestamp_ms": record.timestamp_ms,
        "key": encode_bytes(record.key, gate),
        "value": encode_bytes(record.value, gate),
        "headers": [[name, encode_bytes(value, gate)] for name, value in record.headers or ()],
    }


def describe_stored_formats(stored):
    """Returns a set of lines for each format in `stored`, without the values that differ between runs."""
    formats = {}
    for name, topic in stored["topics"].items():
        lines = formats[name] = set()
        if name.startswith("streamdq.") and name not in SHARED_TOPICS:
            lines.update(f"config {key}={value}" for key, value in topic["config"].items())
        for record in topic["records"]:
            lines.add("headers " + " ".join(header for header, _ in record["headers"]))
            for header, value in record["headers"]:
                if header in ("streamdq.violations", "streamdq.replay"):
                    lines |= describe_structure(json.loads(value), header)
            if name in (SUMMARIES_TOPIC, STATE_TOPIC):
                lines |= describe_binary_record(record["key"], decode_bytes(record["value"]))
            elif name.startswith("streamdq.") or name.endswith(".responses"):
                value = json.loads(decode_bytes(record["value"]))
                lines |= describe_structure(value) | {f"version {value['version']}"}
    formats["redis"] = describe_claims(stored)
    formats["export"] = describe_structure([json.loads(line) for line in stored["export"].splitlines()])
    formats["alerts"] = describe_structure(stored["alerts"])
    formats["groups"] = {f"{group} {topic}" for group, (topic, offset) in stored["offsets"].items() if offset > 0}
    return formats


def describe_binary_record(key, value):
    lines = {f"version {value[0]}"}
    if signature := re.match("[0-9a-f]{16}", key):
        lines.add(f"signature {signature[0]}")
    name = re.sub(r"/\d+", "/TIME", re.sub("^[0-9a-f]{16}", "SIGNATURE", key))
    if name == "SIGNATURE/baseline#0":
        _, group_count, arrays = msgspec.msgpack.decode(value[2:])
        return lines | {f"{name} version {value[1]}, array bytes {[len(array) // group_count for array in arrays]}"}
    if name in ("core#0", "report", "trigger", "SIGNATURE", "SIGNATURE/ahead#0", "SIGNATURE/groups#0"):
        structure = describe_structure(msgspec.msgpack.decode(value[1:]), name)
        # Whether a summary is empty depends on the time of the checkpoint.
        return lines | {line for line in structure if not (name == "SIGNATURE/ahead#0" and "[][]" in line)}
    return lines | {name}


def describe_claims(stored):
    ids, lines = stored["ids"], set()

    def normalize_key(key):
        return re.sub(r":\d+$", ":GENERATION", key.replace(ids["cluster"], "CLUSTER"))

    for key, members in stored["redis_sorted_sets"].items():
        lines |= {f"{normalize_key(key)} member {normalize_key(member)}" for member in members}
    for key, items in stored["redis_hashes"].items():
        name = normalize_key(key)
        for field, value in (map(decode_bytes, item) for item in items):
            if name.endswith(":GENERATION"):
                lines.add(f"{name} {len(field)} bytes to {len(value)} bytes")
            elif field == b"spec":
                spec = value.decode().replace(ids["source"], "SOURCE").replace(ids["clean"], "CLEAN")
                lines.add(f"{name} spec {spec}")
            else:
                lines.add(f"{name} field {field.decode()}")
    return lines
