"""Generated clicks on the demo's impressions. A few precede their impression, have none, or come from a bot."""

import random
import uuid
from collections import deque
from collections.abc import Iterator
from itertools import count

import orjson

from streamdq.cli.demo.impressions import Record

CLICKS_PER_SECOND = 10
ORPHAN_RULE, BOT_RULE = "impression_id.exists_in", "not_a_bot"  # in clicks-rules.yaml
_CLICK_DELAY_MS = 1000  # after the impression, or before it for an early click; less than the rule's `wait`
_KIND_CYCLE = ["orphan", "early", "bot", "bot", "bot", "bot", *["normal"] * 24]
_BOT_ADDRESS = "203.0.113.66"


def generate_clicks(impressions: Iterator[Record], start_ms: int) -> Iterator[Record]:
    """Yield records endlessly, with evenly spaced timestamps from `start_ms`, at which `impressions` also start."""
    rng = random.Random(1)
    valid_impressions = (record for record in impressions if not record.violated_rule)
    window = deque([next(valid_impressions)])  # those within `_CLICK_DELAY_MS` of the click
    for sequence_number in count():
        timestamp_ms = start_ms + sequence_number * 1000 // CLICKS_PER_SECOND
        while window[-1].timestamp < timestamp_ms + _CLICK_DELAY_MS:
            window.append(next(valid_impressions))
        while window[0].timestamp < timestamp_ms - _CLICK_DELAY_MS:
            window.popleft()
        kind = _KIND_CYCLE[sequence_number % len(_KIND_CYCLE)]
        impression_record = window.pop() if kind == "early" else window.popleft()
        impression = orjson.loads(impression_record.value)
        click = {
            "click_id": _generate_uuid(rng),
            "impression_id": _generate_uuid(rng) if kind == "orphan" else impression["impression_id"],
            "cost": round(rng.uniform(0.05, 2), 2),
            "currency": impression["currency"],
            "publisher": impression["publisher"],
            "device": {"ip": _BOT_ADDRESS if kind == "bot" else impression["device"]["ip"]},
        }
        yield Record(impression_record.key, orjson.dumps(click), [], timestamp_ms, 0, None, None)


def _generate_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))
