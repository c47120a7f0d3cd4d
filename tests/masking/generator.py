"""Generates records with secrets in random shapes, and finds those secrets in any output."""

import json
import random
import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from tests.harness import Record

RULES = """
fields:
  id: {type: integer}
  price: {type: number, min: 0}
  note: {type: string, max_length: 3}
  ssn: {type: string, max_length: 3, sensitive: true}
  cards[].pan: {type: string, max_length: 3, sensitive: true}
  cards[].brand: {type: string}
  user.homeAddress: {type: object, sensitive: true}
  user.tier: {type: string}
  $key: {max_length: 3}
  $headers.trace: {max_length: 3}
  $headers.auth: {sensitive: true}
checks:
  whole_record: {json_schema: record.schema.json}
monitors:
  by_key: {measure: count, by: $key, window: 1s, max: 0}
  by_header: {measure: count, by: $headers.trace, window: 1s, max: 0}
  by_payload: {measure: count, by: payload, window: 1s, max: 0}
"""
SCHEMA = {
    "additionalProperties": {"type": ["object", "number"], "additionalProperties": False},
    "propertyNames": {"maxLength": 12},
}
VISIBLE_TEXT = "ordinary"  # in every decodable record, and no output may hide it
_SECRET_PATTERN = re.compile("7395[0-9]{8}")
# The steps to a sensitive value. An integer is a list index.
_SENSITIVE_STEPS = (("ssn",), ("cards", 0, "pan"), ("user", "homeAddress", "street"))


@dataclass
class Sample:
    records: list[Record]
    records_by_secret: dict[str, Record]

    def find_leaks(self, output):
        """Return the records whose secret is in `output`, even with other punctuation, such as a number's commas."""
        matches = set(_SECRET_PATTERN.findall(re.sub(r"%[0-9A-F]{2}|[-., ]", "", output)))
        return [record.content for secret, record in self.records_by_secret.items() if secret in matches]


def generate_sample(seed, record_count):
    """Every record fails a rule."""
    rng = random.Random(seed)
    secrets = [f"7395{number:08}" for number in rng.sample(range(10**8), record_count)]
    records = []
    for index, secret in enumerate(secrets):
        value, key, headers = _generate_record(rng, index, secret)
        records.append(Record(value, key, headers))
    return Sample(records, dict(zip(secrets, records, strict=True)))


def _generate_record(rng, index, secret):
    document = {"id": index, "price": -1, "label": VISIBLE_TEXT}
    key, headers = b"k", []
    if rng.random() < 0.1:
        headers.append((rng.choice(["auth", "AUTH", "X-SSN"]), secret.encode()))
    else:
        value = rng.choice([secret, int(secret), _add_hyphens(secret), [secret], {"string": secret}, {secret: True}])
        document |= _generate_shape(rng, list(rng.choice(_SENSITIVE_STEPS)), value)
    copy = rng.choice([secret, f"user:{secret}", f"u{secret}x", _add_hyphens(secret), json.dumps({"k": secret})])
    match rng.randrange(9):
        case 0:
            key = copy.encode()
        case 1:
            key = b"\0\xff" + copy.encode()
        case 2:
            headers.append(("trace", copy.encode()))
        case 3:
            headers.append((copy, b"1"))
        case 4:
            document["note"] = copy
        case 5:
            document["counts"] = {copy: 1}
        case 6:
            document[copy] = 1
    value = json.dumps(document).encode()
    is_truncated = rng.random() < 0.1 and secret.encode() in json.dumps(document.get("ssn")).encode()
    return value[:-1] if is_truncated else value, key, headers


def _add_hyphens(secret):
    return f"{secret[:4]}-{secret[4:8]}-{secret[8:]}"


def _generate_shape(rng, steps, value):
    """Return the members of a document that has `value` at some variant of `steps`."""
    convert_case = rng.choice([str, str, str.upper, str.title, lambda name: re.sub("([A-Z])", r"_\1", name).lower()])
    steps = [convert_case(step) if isinstance(step, str) else step for step in steps]
    flattened_count = rng.randint(1, len(steps))
    head, *tail = map(str, steps[:flattened_count])
    separator = rng.choice([".", "_", "/", "__", "-", ":", "[]"])
    name = head + "".join(f"[{step}]" if separator == "[]" else separator + step for step in tail)
    for step in reversed(steps[flattened_count:]):
        value = {step: value} if isinstance(step, str) else rng.choice([[value], {"2": value}, {"visa": value}, value])
    members = {name: value}
    return rng.choice(
        [
            *[members] * 6,
            {"payload": members},
            {"payload": [members]},
            {"payload": [{"key": name, "value": value}]},
            {"payload": json.dumps(members)},
            {"payload": json.dumps(json.dumps(members))[:-3]},
            {"payload": f"https://example.com/?{urlencode({name: json.dumps(value)}, quote_via=quote)}"},
            {name: json.dumps(value)},
        ]
    )
