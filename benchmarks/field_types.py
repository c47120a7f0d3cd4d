"""Measures the CPU time that decoding and one field's `type` rule take for each JSON record. It needs no server."""

import random
import time
from pathlib import Path
from uuid import UUID

import orjson

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.formats.json.codec import JsonFormat

RECORD_COUNT, RUN_COUNT = 12_000, 50
FIELDS_BY_CASE = {
    "number": {"price": {"type": "number"}},
    "decimal": {"price": {"type": "decimal"}},
    "decimal, quoted": {"price_text": {"type": "decimal", "quoted": True}},
    "integer": {"count": {"type": "integer"}},
    "timestamp, integer ms": {"epoch_ms": {"unit": "ms"}},
    "timestamp, integer ns": {"epoch_ns": {"unit": "ns"}},
    "timestamp, fractional s": {"epoch_s": {"unit": "s"}},
    "timestamp, RFC 3339": {"time_text": {"type": "timestamp"}},
    "timestamp, no zone": {"local_time_text": {"type": "timestamp"}},
    "timestamp, basic format": {"basic_time_text": {"type": "timestamp"}},
}


def create_record(rng: random.Random) -> bytes:
    price, epoch_ms = rng.randrange(1, 10**6) / 100, 1_767_225_600_000 + rng.randrange(10**6)
    time_text = f"2026-03-01T12:{rng.randrange(60):02}:{rng.randrange(60):02}.{rng.randrange(1000):03}"
    return orjson.dumps(
        {
            "id": UUID(int=rng.getrandbits(128)),
            "price": price,
            "price_text": f"{price:.2f}",
            "count": rng.randrange(1000),
            "epoch_ms": epoch_ms,
            "epoch_ns": epoch_ms * 10**6 + rng.randrange(10**6),
            "epoch_s": epoch_ms / 1000,
            "time_text": f"{time_text}Z",
            "local_time_text": time_text.replace("T", " "),
            "basic_time_text": time_text.replace("-", "").replace(":", ""),
            "device": {"ua": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36", "ip": "10.1.2.3"},
        }
    )


def measure_cpu_seconds(engine: Engine, values: list[bytes]) -> float:
    start_seconds = time.process_time()
    verdicts = engine.evaluate_batch(Batch(values))
    cpu_seconds = time.process_time() - start_seconds
    assert not verdicts.compute_rejected_mask().any()
    return cpu_seconds


def main() -> None:
    rng = random.Random(0)
    values = [create_record(rng) for _ in range(RECORD_COUNT)]
    print(f"{len(values[0])}-byte records; the best of {RUN_COUNT} runs")
    engines = [Engine(compile_rules({"fields": fields}, Path()), JsonFormat()) for fields in FIELDS_BY_CASE.values()]
    # The cases alternate, so that a change in the machine's speed affects all of them.
    runs = [[measure_cpu_seconds(engine, values) for engine in engines] for _ in range(RUN_COUNT)]
    for case, cpu_seconds in zip(FIELDS_BY_CASE, zip(*runs, strict=True), strict=True):
        print(f"{case:28}{min(cpu_seconds) / RECORD_COUNT * 1e6:5.2f} µs")


if __name__ == "__main__":
    main()
