"""Templates of the records that the campaign sends to a gate with rules/ad-impressions.yaml and `EXTRA_RULES`."""

import json
import random
from enum import Enum
from typing import NamedTuple

DUPLICATE_RULE, DECODE_RULE = "impression_id.unique_within", "decode"
COUNT_RULE, BID_RULE = "not_a_bot", "bid_id.exists_in"
MAX_COUNT, COUNT_WINDOW_MS = 5, 10_000
BID_WINDOW_MS, BID_WAIT_MS = 120_000, 10_000
EXTRA_RULES = f"""
transform:
  - currency = upper(currency)
fields:
  bid_id:
    type: integer
    exists_in: {{topic: BID_TOPIC, format: json, field: id, within: {BID_WINDOW_MS}ms, wait: {BID_WAIT_MS}ms}}
checks:
  {COUNT_RULE}: {{fields: [device.ip], max_count: {MAX_COUNT}, within: {COUNT_WINDOW_MS}ms}}
"""
_FAILURE_RATIO, _LOWER_CASE_RATIO, _BID_RATIO, _BOT_RATIO = 0.04, 0.1, 0.2, 0.03
_BOT_COUNT = 5
_ID_FORMAT = "%(id)08x-0000-4000-8000-000000000000"

# By rule name: the field values that fail that rule and no other. `served_at` is relative to the Kafka timestamp.
_INVALID_FIELDS = {
    "impression_id.format": {"impression_id": _ID_FORMAT[:-4]},
    "served_at.max_delay": {"served_at": -3_600_000},
    "served_at.max_future": {"served_at": 3_600_000},
    "price.required": {"price": None},
    "price.type": {"price": "30"},
    "price.max": {"price": 101},
    "publisher.pattern": {"publisher": "NEWS.EXAMPLE.COM"},
    "currency.one_of": {"currency": "BTC"},
    "device.ip.format": {"device": {"ip": "203.0.113.256", "ua": "Mozilla/5.0"}},
    "price_covers_floor": {"floor": 99},
}
_VIOLATED_RULES = [*_INVALID_FIELDS, DECODE_RULE, *[DUPLICATE_RULE] * 4]

# What follows the registry's framing in a poison record. Each fails `decode`.
OVERSIZED_PAYLOAD = b"{" + b" " * 34_000_000 + b"}"  # compresses to fit the topic, and is quarantined as a stub
POISON_PAYLOADS = [
    OVERSIZED_PAYLOAD,
    b"",
    b"null",
    b"\x00" * 500_000,
    b"[" * 200_000 + b"]" * 200_000,
    b'{"device":' * 50_000,
    b'{"publisher":"\xff\xfe"}',
    b'{"price":NaN}',
    b"{}{}",
]


class BidTiming(Enum):
    """The value is the bid's timestamp minus that of its impression, in ms."""

    EARLIER = 0
    LATER = 3000
    EXPIRED = -BID_WINDOW_MS - 1000
    MISSING = None


_BID_TIMING_WEIGHTS = {BidTiming.EARLIER: 90, BidTiming.LATER: 6, BidTiming.EXPIRED: 2, BidTiming.MISSING: 2}


class Template(NamedTuple):
    key: bytes
    value_format: bytes  # takes `framing`, `id`, `served_at`, `bid_id` and `currency`
    event_time_skew_ms: int
    currency: str  # after the transform
    is_lower_case: bool
    ip: str
    bid_timing: BidTiming | None  # None if it has no `bid_id`
    violated_rule: str | None  # except for `exists_in` and `max_count`


def generate_templates(template_count, seed):
    """The first template is valid."""
    rng = random.Random(seed)
    return [
        _build_template(rng, rng.choice(_VIOLATED_RULES) if index and rng.random() < _FAILURE_RATIO else None)
        for index in range(template_count)
    ]


def _build_template(rng, violated_rule):
    fields = {
        "impression_id": _ID_FORMAT,
        "request_id": f"req-{rng.getrandbits(64):016x}",
        "served_at": -rng.randrange(2000),
        "price": round(rng.uniform(5, 25), 4),
        "floor": round(rng.uniform(0.1, 4), 4),
        "currency": rng.choice(["USD", "USD", "EUR", "GBP"]),
        "publisher": f"news-{rng.randrange(500)}.example.com",
        "campaign_id": rng.randrange(100_000),
        "device": {
            "ip": f"10.{rng.randrange(256)}.{rng.randrange(256)}.{rng.randrange(256)}",
            "ua": f"Mozilla/5.0 (Linux; Android 14; K) AppleWebKit/537.36 Chrome/{rng.randrange(110, 140)}.0 Mobile",
        },
    } | _INVALID_FIELDS.get(violated_rule, {})
    is_valid = violated_rule in (None, DUPLICATE_RULE)
    if is_valid and rng.random() < _BOT_RATIO:
        fields["device"]["ip"] = f"192.0.2.{rng.randrange(_BOT_COUNT)}"
    placeholders, bid_timing = {"served_at": "<%(served_at)d>", "currency": "%(currency)b"}, None
    if is_valid and rng.random() < _BID_RATIO:
        [bid_timing] = rng.choices(list(_BID_TIMING_WEIGHTS), list(_BID_TIMING_WEIGHTS.values()))
        placeholders["bid_id"] = "<%(bid_id)d>"
    text = json.dumps(fields | placeholders, separators=(",", ":")).replace('"<', "").replace('>"', "")
    return Template(
        key=b"user-%d" % rng.randrange(1_000_000),
        value_format=b"%(framing)b" + (text[:-20] if violated_rule == DECODE_RULE else text).encode(),
        event_time_skew_ms=fields["served_at"],
        currency=fields["currency"],
        is_lower_case=rng.random() < _LOWER_CASE_RATIO,
        ip=fields["device"]["ip"],
        bid_timing=bid_timing,
        violated_rule=violated_rule,
    )
