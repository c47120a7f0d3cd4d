"""Generated ad impressions of about 400 bytes, of which 4% fail rules/ad-impressions.yaml.

They are also the benchmark's standard workload, so a change here invalidates earlier results.
"""

import random
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

import orjson
from confluent_kafka import Producer

PARTITION_COUNT = 6
DEFAULT_FAILURE_RATIO = 0.04
DUPLICATE_RULE = "impression_id.unique_within"

type Event = dict[str, Any]

# By rule name: a function that returns the field values that fail that rule and no other.
FAULTS: dict[str, Callable[[Event], Event]] = {
    "impression_id.format": lambda event: {"impression_id": event["impression_id"][:-4]},
    "served_at.max_delay": lambda event: {"served_at": event["served_at"] - 3_600_000},
    "served_at.max_future": lambda event: {"served_at": event["served_at"] + 3_600_000},
    "price.required": lambda event: {"price": None},
    "price.type": lambda event: {"price": str(event["price"])},
    "price.max": lambda event: {"price": event["price"] + 100},
    "publisher.pattern": lambda event: {"publisher": event["publisher"].upper()},
    "currency.one_of": lambda event: {"currency": "BTC"},
    "device.ip.format": lambda event: {"device": {**event["device"], "ip": "203.0.113.256"}},
    "price_covers_floor": lambda event: {"floor": event["price"] + 1},
}
FAULT_MIX = [*FAULTS, "decode", *[DUPLICATE_RULE] * 4]


class Record(NamedTuple):
    key: bytes
    value: bytes
    headers: list[tuple[str, Any]]
    timestamp: int
    partition: int
    violated_rule: str | None
    duplicate_of: int | None  # for a duplicate, the sequence number of the first record with its id

    def send(self, producer: Producer, topic: str) -> None:
        while True:
            try:
                return producer.produce(
                    topic, self.value, self.key, self.partition, timestamp=self.timestamp, headers=self.headers
                )
            except BufferError:
                producer.poll(0.01)


def generate_impressions(
    start_ms: int,
    records_per_second: int,
    seed: int = 0,
    encode: Callable[[Event], bytes] = orjson.dumps,
    failure_ratio: float = DEFAULT_FAILURE_RATIO,
) -> Iterator[Record]:
    """Yield records endlessly, with evenly spaced timestamps from `start_ms`. `seed` determines the ids and faults."""
    rng = random.Random(seed)
    recent_clean_records: deque[tuple[int, int, str]] = deque(maxlen=10_000)
    for sequence_number in count():
        timestamp_ms = start_ms + sequence_number * 1000 // records_per_second
        event = _generate_event(rng, sequence_number, timestamp_ms)
        user_id = rng.randrange(1_000_000)
        duplicate_of = None
        violated_rule = rng.choice(FAULT_MIX) if recent_clean_records and rng.random() < failure_ratio else None
        if violated_rule is None:
            recent_clean_records.append((sequence_number, user_id, event["impression_id"]))
        elif violated_rule == DUPLICATE_RULE:
            duplicate_of, original_user_id, event["impression_id"] = rng.choice(recent_clean_records)
            # Half of the duplicates go to the original's partition, and half to another.
            user_id = original_user_id + rng.choice([0, rng.randrange(1, PARTITION_COUNT)])
        elif violated_rule in FAULTS:
            event |= FAULTS[violated_rule](event)
        value = encode(event)[:-20] if violated_rule == "decode" else encode(event)
        key = b"user-%d" % user_id
        headers = [("seq", b"%d" % sequence_number)]
        yield Record(key, value, headers, timestamp_ms, user_id % PARTITION_COUNT, violated_rule, duplicate_of)


def _generate_event(rng: random.Random, sequence_number: int, timestamp_ms: int) -> Event:
    floor_price = rng.uniform(0.1, 5)
    return {
        "impression_id": str(uuid.UUID(int=rng.getrandbits(128), version=4)),
        "request_id": f"req-{sequence_number:012d}",
        "served_at": timestamp_ms - rng.randrange(2000),
        "price": round(floor_price + rng.uniform(0.01, 20), 4),
        "floor": round(floor_price, 4),
        "currency": rng.choice(["USD", "USD", "EUR", "GBP"]),
        "publisher": f"news-{rng.randrange(500)}.example.com",
        "campaign_id": rng.randrange(100_000),
        "creative_id": rng.randrange(10_000_000),
        "slot": {"width": 300, "height": 250},
        "device": {
            "ip": f"10.{rng.randrange(256)}.{rng.randrange(256)}.{rng.randrange(256)}",
            "ua": f"Mozilla/5.0 (Linux; Android 14; K) AppleWebKit/537.36 Chrome/{rng.randrange(110, 140)}.0 Mobile",
            "country": rng.choice(["US", "DE", "GB", "FR"]),
        },
    }
