"""Measures the CPU time of one SQL check, also as a fraction of decoding and type-checking its fields."""

import random
import time
from pathlib import Path

import orjson

from streamdq.config.rules import compile_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.sql import SqlPredicate
from streamdq.formats.json.codec import JsonFormat

BATCH_SIZES = (10, 12_000)
ROUND_COUNT = 15
FIELDS = {
    **{name: {"type": "number"} for name in ("price", "floor")},
    **{name: {"type": "integer"} for name in ("clicks", "views")},
    **{name: {"type": "decimal"} for name in ("net", "tax", "total")},
    **{name: {"type": "timestamp", "unit": "ms"} for name in ("served_at", "sent_at")},
    **{name: {"type": "string"} for name in ("kind", "email", "day")},
}
EXPRESSIONS = [
    "price >= floor",
    "views = 0 or clicks / views <= 0.2",
    "net + tax = total",
    "round(price, 2) = price",
    "served_at - sent_at <= interval '5 seconds'",
    "extract(year from served_at) > 2000",
    "date(day) > '2000-01-01'",
    "kind in ('impression', 'click')",
    "lower(email) like '%@example.com'",
    "split_part(email, '@', 2) <> ''",
    "ln(price + 1) >= 0",
]


def build_record(rng: random.Random) -> bytes:
    net, tax, served_at = rng.randrange(10**6), rng.randrange(10**5), 1_767_225_600_000 + rng.randrange(10**9)
    record = {"price": rng.randrange(50, 999) / 100, "floor": 0.5, "clicks": rng.randrange(3), "views": 20 + net % 999}
    record |= {"net": net / 100, "tax": tax / 100, "total": (net + tax) / 100, "day": f"2026-03-{1 + net % 28:02}"}
    record |= {"served_at": served_at, "sent_at": served_at - 20, "kind": "click", "email": f"u{net}@example.com"}
    return orjson.dumps(record)


def measure_seconds(engine: Engine, predicate: SqlPredicate, values: list[bytes]) -> tuple[float, float]:
    """Return the least CPU time to decode and type-check `values`, and then to evaluate `predicate` on them."""
    decode_seconds, check_seconds = [], []
    for _ in range(ROUND_COUNT):
        start_seconds = time.process_time()
        verdicts = engine.evaluate_batch(Batch(values))
        decoded_seconds = time.process_time()
        true_mask, _, _ = predicate.evaluate_masks(verdicts.table, verdicts.decoded)
        check_seconds.append(time.process_time() - decoded_seconds)
        decode_seconds.append(decoded_seconds - start_seconds)
        assert true_mask.all()
    return min(decode_seconds), min(check_seconds)


def main() -> None:
    rng = random.Random(0)
    values = [build_record(rng) for _ in range(max(BATCH_SIZES))]
    print("| Check | µs for a batch of 10 | ns a record, in 12,000 | Of decoding its fields |\n|---|--:|--:|--:|")
    for sql in EXPRESSIONS:
        rules = compile_rules({"fields": {name: FIELDS[name] for name in FIELDS if name in sql}}, Path())
        engine, predicate = Engine(rules, JsonFormat()), SqlPredicate(sql, rules.fields)
        (_, small), (decode, large) = (measure_seconds(engine, predicate, values[:size]) for size in BATCH_SIZES)
        print(f"| `{sql}` | {small * 1e6:.0f} | {large / len(values) * 1e9:.0f} | {large / decode:.0%} |")


if __name__ == "__main__":
    main()
