"""A renamed field keeps its rules and its masking, whichever of the rules and the writer schema is newer."""

import json
from pathlib import Path
from uuid import UUID

import fastavro
import pytest

from streamdq.analysis.profile import profile_source
from streamdq.cli import main
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.core.placeholders import decode_documents
from streamdq.sources.envelope import read_envelopes, write_envelopes
from tests.core.helpers import build_engine
from tests.formats.support import (
    build_record_schema,
    create_avro_format,
    encode_avro_record,
    evaluate_values,
    open_format,
)
from tests.replay.fix_helpers import apply_fix
from tests.sources.support import get_source_failed_rules, open_file_source


def build_field(name, field_type, *aliases):
    return {"name": name, "type": field_type, "aliases": list(aliases)}


def build_schema(name, *fields, **attributes):
    return {"type": "record", "name": name, "fields": list(fields), **attributes}


def build_order_schema(price, items, item_schema):
    items_type = ["null", {"type": "array", "items": item_schema}]
    return build_schema(
        "Order", build_field(price[0], "int", *price[1:]), build_field(items[0], items_type, *items[1:])
    )


# Each version has only the aliases for the version before it.
SCHEMAS = [
    build_order_schema(["cost"], ["lines"], build_schema("Line", build_field("pan", "string"))),
    build_order_schema(
        ["price", "cost"],
        ["items", "lines"],
        build_schema("Item", build_field("card", "string", "pan"), aliases=["Line"], namespace="shop"),
    ),
    build_order_schema(["amount", "price"], ["items"], build_schema("Item", build_field("card", "string"))),
]
NAMES = [("cost", "lines", "pan"), ("price", "items", "card"), ("amount", "items", "card")]
SECRET = "4111-secret"


def build_order(version, price):
    price_name, items_name, card_name = NAMES[version]
    return {price_name: price, items_name: [{card_name: SECRET}]}


def build_rules(version):
    price_name, items_name, card_name = NAMES[version]
    card_rules = "{required: true, sensitive: true}"
    return f"fields: {{{price_name}: {{required: true, min: 0}}, '{items_name}[].{card_name}': {card_rules}}}"


def encode_orders(registry, price):
    """Return an order of each version."""
    schema_ids = [registry.register_schema("orders-value", schema)["id"] for schema in SCHEMAS]
    return [
        b"\0" + schema_id.to_bytes(4) + encode_avro_record(SCHEMAS[version], build_order(version, price))
        for version, schema_id in enumerate(schema_ids)
    ]


def write_order_file(name, version):
    with Path(name).open("wb") as file:
        fastavro.writer(file, SCHEMAS[version], [build_order(version, -1)])


@pytest.mark.parametrize("rules_version", range(3))
def test_rules_masking_and_fixes_apply_to_every_version_on_a_topic(registry, rules_version):
    values, rules, price_name = encode_orders(registry, -1), build_rules(rules_version), NAMES[rules_version][0]
    record_messages = evaluate_values(open_format("avro", registry), rules, values)
    assert list(map(list, record_messages)) == [[f"{price_name}.min"]] * 3

    engine = Engine(build_engine(rules).rules, open_format("avro", registry))
    documents = decode_documents(engine.format, Batch(values))
    assert documents == [build_order(rules_version, -1)] * 3
    assert SECRET not in str(list(map(engine.rules.masked_paths.mask_document, documents)))

    fix, record_format = f"{price_name} = abs({price_name})", open_format("avro", registry)
    fixed_values = [apply_fix(fix, value, record_format=record_format, rules=rules)[0] for value in values]
    assert fixed_values == encode_orders(registry, 1)


def test_the_failing_file_of_a_check_masks_every_version(registry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rules.yaml").write_text(build_rules(0))
    Path("export.jsonl").write_bytes(b"".join(write_envelopes(Batch(encode_orders(registry, -1)))))
    write_order_file("order.avro", 1)
    for source_arguments in (["export.jsonl", "--format", "avro", "--registry", registry.url], ["order.avro"]):
        monkeypatch.setattr("sys.argv", ["streamdq", "check", "rules.yaml", *source_arguments, "--failing", "a.jsonl"])
        with pytest.raises(SystemExit, match="1"):
            main()
        batches = list(read_envelopes("a.jsonl", enumerate(Path("a.jsonl").read_bytes().splitlines())))
        assert batches and all(value and SECRET.encode() not in value for batch in batches for value in batch.values)


def test_a_verdict_does_not_depend_on_the_versions_that_were_decoded_before(registry):
    value = encode_orders(registry, -1)[0]
    guid_value = b"\1" + UUID(registry.register_schema("orders-value", SCHEMAS[0])["guid"]).bytes + value[5:]
    for framed_value in (value, guid_value):
        [messages] = evaluate_values(open_format("avro", registry), build_rules(2), [framed_value])
        assert list(messages) == ["amount.min"]


def test_versions_are_fetched_only_for_a_name_that_the_writer_schema_lacks(registry):
    values = encode_orders(registry, 1)
    for rules_version in (0, 1):
        assert evaluate_values(open_format("avro", registry), build_rules(rules_version), [values[1]]) == [{}]
    assert registry.requests == ["/schemas/ids/2"] * 2


def test_an_outage_while_versions_are_listed_fails_no_record(registry):
    batch = Batch(encode_orders(registry, 1)[:1])
    engine = Engine(build_engine(build_rules(2)).rules, open_format("avro", registry))
    registry.version_listing_status = 503
    with pytest.raises(Unavailable):
        engine.evaluate_batch(batch)
    registry.status = 403  # for every path
    with pytest.raises(Unavailable):
        engine.evaluate_batch(batch)
    registry.status = registry.version_listing_status = None
    assert not engine.evaluate_batch(batch).compute_rejected_mask().any()


def test_a_registry_that_forbids_listing_versions_does_not_block_decoding(registry, caplog):
    registry.version_listing_status = 403
    record_messages = evaluate_values(open_format("avro", registry), build_rules(0), encode_orders(registry, -1))
    assert list(map(list, record_messages)) == [["cost.min"], ["cost.min"], ["cost.required"]]
    assert "HTTP status 403, so Avro aliases may not apply" in caplog.text


def decode_with_rules(schema, rules, record):
    engine = Engine(build_engine(rules).rules, create_avro_format(schema))
    return decode_documents(engine.format, Batch([encode_avro_record(schema, record)]))[0]


def test_a_field_with_the_name_takes_precedence_over_an_alias():
    schema = build_schema("Order", build_field("new", "int", "old"), build_field("old", "int"))
    assert decode_with_rules(schema, "fields: {old: {min: 0}}", {"new": 1, "old": 2}) == {"new": 1, "old": 2}


def test_rules_may_use_both_names_of_a_field():
    schema = build_schema("Order", build_field("new", "int", "old"))
    rules = "fields: {old: {min: 0}, new: {max: -2}}"
    record_format, value = create_avro_format(schema), encode_avro_record(schema, {"new": -1})
    assert list(map(sorted, evaluate_values(record_format, rules, [value]))) == [["new.max", "old.min"]]
    assert apply_fix("old = 1, new = 1", value, record_format=record_format, rules=rules) == [b"\2"]


def test_each_use_of_a_named_type_has_the_names_of_its_own_rules():
    address = build_schema("Address", build_field("new", "int", "old"))
    schema = build_record_schema(a=address, b="Address", c={"type": "map", "values": "Address"}, next=["null", "Event"])
    inner_record = {"a": {"new": 1}, "b": {"new": 2}, "c": {"home": {"new": 3}}, "next": None}
    rules = "fields: {a.old: {min: 0}, b.new: {min: 0}, c.home.old: {min: 0}, next.b.old: {min: 0}}"
    assert decode_with_rules(schema, rules, inner_record | {"next": inner_record}) == {
        "a": {"old": 1},
        "b": {"new": 2},
        "c": {"home": {"old": 3}},
        "next": inner_record | {"b": {"old": 2}},
    }


@pytest.mark.parametrize("rules_version", range(3))
def test_rules_and_masking_apply_to_every_version_in_a_glob(rules_version, tmp_path):
    for version in range(3):
        write_order_file(tmp_path / f"{version}.avro", version)
    rules, pattern = build_rules(rules_version), tmp_path / "*.avro"
    assert get_source_failed_rules(rules, pattern) == [[f"{NAMES[rules_version][0]}.min"]] * 3
    profile = profile_source(open_file_source(pattern), rules=build_engine(rules).rules)
    assert profile.records == 3 and SECRET not in repr(profile)


def test_a_schema_file_gives_the_aliases_for_an_older_file(tmp_path):
    write_order_file(path := tmp_path / "old.avro", 0)
    with pytest.raises(StreamdqError, match="no column matches the field 'price'"):
        get_source_failed_rules(build_rules(1), path)
    (schema_path := tmp_path / "new.avsc").write_text(json.dumps(SCHEMAS[1]))
    assert get_source_failed_rules(build_rules(1), path, schema=schema_path) == [["price.min"]]
