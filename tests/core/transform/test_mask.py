"""`mask` keeps a field's value out of the clean topic."""

import json
import random

import pytest

from streamdq.core.errors import ConfigError, StreamdqError
from streamdq.infra.claims.manager import format_claims_spec
from tests.core.helpers import build_batch, build_engine
from tests.core.transform.support import MASK_KEY, compute_hash, evaluate_records, get_outputs
from tests.formats.support import build_record_schema, create_avro_format, encode_avro_record
from tests.replay.fix_helpers import create_protobuf_format

IP = "10.1.2.3"
HASH = compute_hash(IP)


@pytest.fixture(autouse=True)
def set_mask_key(monkeypatch):
    monkeypatch.setenv("STREAMDQ_MASK_KEY", MASK_KEY + "\n")


def fill_template(template):
    return template.replace("IP", IP).replace("HASH", HASH).encode()


@pytest.mark.parametrize(
    ("record", "hashed", "removed"),
    [
        ('{"device": {"ip": "IP", "n": 1.0}}', '{"device": {"ip": "HASH", "n": 1.0}}', '{"device": {"n": 1.0}}'),
        ('{"device":{"n":1 , "ip":"IP" }}', '{"device":{"n":1 , "ip":"HASH" }}', '{"device":{"n":1  }}'),
        ('{"ip":"a","device":{}}', '{"ip":"a","device":{}}', '{"ip":"a","device":{}}'),
        ('{"device":{"\\u0069p":"IP"},"device":{}}', '{"device":{}}', '{"device":{}}'),
        ('{"device": {}}', '{"device": {}}', '{"device": {}}'),
        ('{"device":{"ip":"IP","ip":null}}', '{"device":{"ip":null}}', '{"device":{}}'),
        ('{"device":{"ip":"IP","ip":"IP"}}', '{"device":{"ip":"HASH"}}', '{"device":{}}'),
        ('{"device":{"\\u0069p":"IP","ip":"IP"}}', '{"device":{"ip":"HASH"}}', '{"device":{}}'),
        ('{"device":{"ip":"IP"},"device":{}}', '{"device":{}}', '{"device":{}}'),
        ('{"device":{"ip":"IP"},"device":null}', '{"device":null}', '{"device":null}'),
        ('{"device.ip":"IP"}', '{"device.ip":"HASH"}', "{}"),
        ('{"device.ip":"IP","device":{"ip":"IP"}}', '{"device.ip":"HASH","device":{"ip":"HASH"}}', '{"device":{}}'),
    ],
)
def test_every_location_of_a_json_field_is_masked(record, hashed, removed):
    for method, expected in (("hash", hashed), ("remove", removed)):
        rules = json.dumps({"fields": {"device.ip": {"mask": method}}})
        assert get_outputs(rules, [fill_template(record)]) == [fill_template(expected)]


def test_removing_an_object_removes_the_flat_names_inside_it():
    record = b'{"user.email":"a","user.geo.zip":1,"user":{"email":"b"},"user_id":2}'
    assert get_outputs("fields: {user: {mask: remove}}", [record]) == [b'{"user_id":2}']
    assert get_outputs("fields: {user.geo: {mask: remove}}", [record]) == [record.replace(b'"user.geo.zip":1,', b"")]


def test_the_elements_of_a_list_are_masked():
    rules = "fields: {'ips[]': {mask: hash}, 'users[].ip': {mask: remove}}"
    record = fill_template('{"ips":["IP",null,""],"users":[{"ip":"IP","n":1},null,{}]}')
    assert get_outputs(rules, [record]) == [fill_template('{"ips":["HASH",null,""],"users":[{"n":1},null,{}]}')]


def test_rules_read_the_value_before_its_mask():
    outputs = get_outputs("fields: {ip: {format: ipv4, mask: hash}}", [{"ip": IP}, {"ip": "x"}])
    assert (json.loads(outputs[0]), list(outputs[1])) == ({"ip": HASH}, ["ip.format"])


def test_a_value_that_cannot_be_masked_fails_whatever_is_waived():
    rules = "fields: {device.ip: {type: string, mask: hash, on_fail: warn, sample: 1%, when: $key = 'a'}}"
    records = [
        {"device": {"ip": 167838211}},
        {"device": {"ip": [IP]}},
        {"device": [{"ip": IP}]},
        {"device": {"ip": IP}},
    ]
    verdicts = evaluate_records(rules, records)
    verdicts.waive_rules(list(verdicts.outcomes))
    assert [verdict.violations for verdict in verdicts.to_list() if not verdict] == [
        [{"rule": "mask", "message": f"cannot hash device.ip: {cause}"}]
        for cause in ("it is not a string", "it is not a string", "device is not an object")
    ]
    assert json.loads(verdicts.clean_batch.values[3]) == {"device": {"ip": HASH}}


def test_a_check_that_is_named_mask_can_be_waived():
    verdicts = evaluate_records("checks: {mask: {field: n, min: 1}}", [{"n": 0}])
    verdicts.waive_rules(["mask"])
    assert verdicts.to_list()[0].valid


def test_keys_and_headers_are_masked_also_in_a_tombstone():
    rules = "fields: {$key: {mask: hash}, $headers.ip: {mask: hash}, $headers.token: {mask: remove}}"
    headers = [("ip", IP.encode()), ("token", b"t"), ("ip", IP.encode()), ("other", b"o")]
    clean = evaluate_records(rules, [None, {}], keys=[IP.encode(), None], headers=[headers, None]).clean_batch
    assert clean.keys == [HASH.encode(), None]
    expected_headers = [("ip", HASH.encode())] * 2 + [("other", b"o"), ("streamdq.transform", b"records:0")]
    assert clean.headers == [expected_headers, None]


def test_an_avro_field_is_masked_if_its_schema_allows_it():
    schema = build_record_schema(ip=["string", "bytes"], note=["null", "string"], count="long")
    record_format = create_avro_format(schema)
    records = [encode_avro_record(schema, {"ip": ip, "note": "n", "count": 1}) for ip in (IP, IP.encode())]
    assert get_outputs("fields: {ip: {mask: hash}, note: {mask: remove}}", records, record_format) == [
        encode_avro_record(schema, {"ip": HASH, "note": None, "count": 1}),
        {"mask": "cannot hash ip: it is not a string"},
    ]
    [messages] = get_outputs("fields: {count: {mask: remove}}", records[:1], record_format)
    assert messages == {"mask": "cannot set count: this NoneType does not fit the schema's long"}


def test_a_protobuf_field_is_masked_also_where_the_decoder_ignores_it(tmp_path):
    definitions = "message Event { string ip = 1; int32 age = 2; oneof user { string email = 3; bool guest = 4; } }"
    rules = "fields: {ip: {mask: hash}, age: {mask: remove}, email: {mask: remove}}"
    ip_field, guest_field = b"\x0a\x08" + IP.encode(), b"\x20\x01"
    records = [ip_field * 2 + b"\x10\x2a" + b"\x1a\x03a@b" + guest_field, guest_field]
    outputs = get_outputs(rules, records, create_protobuf_format(tmp_path, definitions))
    assert outputs == [b"\x0a\x40" + HASH.encode() + guest_field, guest_field]


def test_a_mask_of_a_case_also_applies_to_records_without_a_case():
    rules = """
    variants:
      by: type
      on_fail: warn
      cases: {click: {fields: {ip: {mask: hash}}}, view: {fields: {ip: {type: integer}}}}
    """
    records = [{"type": "click", "ip": IP}, {"type": "view", "ip": 5}, {"type": "other", "ip": IP}]
    assert [json.loads(value)["ip"] for value in get_outputs(rules, records)] == [HASH, 5, HASH]


@pytest.mark.parametrize(
    "rules",
    [
        "fields: {ip: {unique_within: 1h, mask: hash}}",
        "{fields: {ip: {type: string, mask: hash}}, checks: {cap: {fields: [type, ip], max_count: 2, within: 1h}}}",
        "fields: {$key: {unique_within: 1h, mask: hash}}",
        "{fields: {ip: {unique_within: 1h}}, variants: {by: type, cases: {a: {fields: {ip: {mask: hash}}}, b: }}}",
        "variants: {by: type, cases: {a: {fields: {ip: {mask: hash, unique_within: 1h}}}, b: }}",
    ],
)
def test_the_clean_topic_restores_the_claims_of_hashed_ids(rules):
    engine = build_engine(rules)
    records = [{"type": case_name, "ip": ip} for case_name in "ab" for ip in (IP, HASH)]
    batch = build_batch(records, keys=[IP.encode(), HASH.encode(), b"\xff", b""], headers=[None] * 4)
    verdicts = engine.evaluate_batch(batch)
    claimed_digests = engine.extract_ids(verdicts).digests.tolist()
    assert claimed_digests[0] != claimed_digests[1]
    assert engine.read_clean_ids(verdicts.clean_batch).digests.tolist() == claimed_digests
    assert engine.read_clean_ids(batch).digests.tolist() == claimed_digests  # written before the mask was added


def test_the_key_is_in_the_claims_spec_but_not_in_the_fingerprint(monkeypatch):
    text = "fields: {ip: {unique_within: 1h, mask: hash}}"
    old_rules = build_engine(text).rules
    monkeypatch.setenv("STREAMDQ_MASK_KEY", MASK_KEY.upper())
    new_rules = build_engine(text).rules
    assert old_rules.fingerprint == new_rules.fingerprint
    assert format_claims_spec([], old_rules) != format_claims_spec([], new_rules)
    assert MASK_KEY not in format_claims_spec([], old_rules) + repr(old_rules)


@pytest.mark.parametrize(("key", "message"), [("", "needs a secret key"), ("hunter2", "weak"), ("ab" * 20, "weak")])
def test_a_missing_or_weak_key_is_refused(monkeypatch, key, message):
    monkeypatch.setenv("STREAMDQ_MASK_KEY", key)
    build_engine("fields: {ip: {mask: remove}}").rules.require_mask_key()
    with pytest.raises(StreamdqError, match=message) as error:
        build_engine("fields: {ip: {mask: hash}}").rules.require_mask_key()
    assert "STREAMDQ_MASK_KEY" in str(error.value)
    assert not key or key not in str(error.value)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("fields: {id: {unique_within: 1h, mask: remove}}", "must have id or its hash"),
        ("fields: {user.id: {unique_within: 1h}, user: {mask: remove}}", "must have user.id or its hash"),
        ("fields: {user: {unique_within: 1h}, user.ip: {mask: hash}}", "must have user or its hash"),
        ("fields: {id: {unique_within: 1h, when: ip = 'a'}, ip: {type: string, mask: hash}}", "for that rule's 'when'"),
        ("fields: {id: {type: integer, mask: hash}}", "a hash is a string"),
        ("fields: {$timestamp: {mask: remove}}", "cannot be masked"),
        ("fields: {$key: {mask: remove}}", "cannot be removed"),
        ("fields: {'ips[]': {mask: remove}}", "put the mask on the list"),
        ("{fields: {type: {mask: hash}}, variants: {by: type, cases: {a: }}}", "selects a record's case"),
    ],
)
def test_a_mask_that_cannot_work_is_refused(rules, message):
    with pytest.raises(ConfigError, match=message):
        build_engine(rules)


def generate_json_object(rng, depth=0):
    """Return text in which `IP` is the value of `ip` only at the top level and inside `device`."""
    members = []
    for _ in range(rng.randrange(4)):
        name = rng.choice(["ip", "\\u0069p", "note", *["device", "device.ip"] * (depth == 0)])
        values = ['"IP"', '"IP"', "null"]
        if name == "note":
            values = ['"ip"', '"\\"ip\\":1,"', '{"ip":"kept"}', "[1, 2]"]
        elif name == "device":
            values = ["null", generate_json_object(rng, 1), generate_json_object(rng, 1)]
        members.append(f'"{name}"{rng.choice([":", " : "])}{rng.choice(values)}')
    return "{" + rng.choice([",", " ,\n"]).join(members) + "}"


@pytest.mark.parametrize("method", ["hash", "remove"])
def test_random_json_keeps_everything_but_the_masked_values(method):
    def mask_document(document):
        masked = {name: value for name, value in document.items() if name not in ("ip", "device.ip")}
        if method == "hash":
            masked |= {name: document[name] and HASH for name in document.keys() - masked.keys()}
        return masked | ({"device": mask_document(document["device"])} if document.get("device") else {})

    rng = random.Random(1)
    records = [fill_template(generate_json_object(rng)) for _ in range(1000)]
    outputs = get_outputs(json.dumps({"fields": {"ip": {"mask": method}, "device.ip": {"mask": method}}}), records)
    assert [output for output in outputs if IP.encode() in output] == []
    assert list(map(json.loads, outputs)) == [mask_document(json.loads(record)) for record in records]
