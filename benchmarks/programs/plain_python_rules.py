"""rules/ad-impressions.yaml as plain Python on orjson's output, for the peers that take one record at a time."""

import re
import zlib
from collections import Counter
from collections.abc import Iterator

import orjson

match_uuid = re.compile(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}").fullmatch
match_publisher = re.compile(r"[a-z0-9.-]+").fullmatch
OCTET_PATTERN = r"(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
match_ipv4 = re.compile(rf"{OCTET_PATTERN}(?:\.{OCTET_PATTERN}){{3}}").fullmatch
CURRENCIES = {"USD", "EUR", "GBP"}
NUMBER_TYPES = (int, float)
UNIQUENESS_RULE = "impression_id.unique_within"

warning_counts: Counter[str] = Counter()


def check_record(value: bytes, timestamp_ms: int) -> tuple[str | None, list[str]]:
    """The record's id, and the rules that it fails."""
    try:
        event = orjson.loads(value)
    except orjson.JSONDecodeError:
        event = None
    if type(event) is not dict:
        return None, ["decode"]
    if zlib.crc32(value) % 100 == 0 and type(device := event.get("device")) is dict:
        warning_counts["known_browser"] += not str(device.get("ua", "Mozilla/")).startswith("Mozilla/")
    return event.get("impression_id"), list(iter_failed_rules(event, timestamp_ms))


def build_quarantine_headers(failed_rules: list[str], origin: str, timestamp_ms: int) -> list[tuple[str, bytes]]:
    """The headers that a quarantined record gains."""
    violations = orjson.dumps([{"rule": rule, "message": f"breaks {rule}"} for rule in failed_rules])
    header_values = {"origin": origin.encode(), "timestamp": b"%d" % timestamp_ms, "violations": violations}
    return [(f"streamdq.{name}", value) for name, value in header_values.items()]


def iter_failed_rules(event: dict, timestamp_ms: int) -> Iterator[str]:
    if (impression_id := event.get("impression_id")) is None:
        yield "impression_id.required"
    elif type(impression_id) is not str:
        yield "impression_id.type"
    elif not match_uuid(impression_id):
        yield "impression_id.format"

    if (served_at := event.get("served_at")) is None:
        yield "served_at.required"
    elif type(served_at) not in NUMBER_TYPES:
        yield "served_at.type"
    elif timestamp_ms - served_at > 600_000:
        yield "served_at.max_delay"
    elif served_at - timestamp_ms > 60_000:
        yield "served_at.max_future"

    if (price := event.get("price")) is None:
        yield "price.required"
    elif type(price) not in NUMBER_TYPES:
        yield "price.type"
    elif not 0 <= price <= 100:
        yield "price.min" if price < 0 else "price.max"

    if (floor := event.get("floor")) is not None:
        if type(floor) not in NUMBER_TYPES:
            yield "floor.type"
        elif type(price) in NUMBER_TYPES and price < floor:
            yield "price_covers_floor"

    if (publisher := event.get("publisher")) is not None:
        if type(publisher) is not str:
            yield "publisher.type"
        elif not match_publisher(publisher):
            yield "publisher.pattern"

    if (currency := event.get("currency")) is not None:
        if type(currency) is not str:
            yield "currency.type"
        elif currency not in CURRENCIES:
            yield "currency.one_of"

    if (device := event.get("device")) is not None:
        if type(device) is not dict or type(ip := device.get("ip")) not in (str, type(None)):
            yield "device.ip.type"
        elif ip is not None and not match_ipv4(ip):
            yield "device.ip.format"
