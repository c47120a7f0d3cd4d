"""The settings of `exists_in`, and its report where there is no gate."""

import json
from pathlib import Path

import pytest

from streamdq import Judge
from streamdq.authoring.examples import load_examples
from streamdq.config.keywords.exists_in import open_referenced_format
from streamdq.config.rules import compile_rules
from streamdq.config.topology import load_topologies
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.errors import ConfigError, StreamdqError
from streamdq.core.references import extract_lookups
from streamdq.formats.json.codec import JsonFormat
from streamdq.formats.json.settings import JsonSettings
from streamdq.infra.connections import Connections
from streamdq.infra.references.decoding import ValueDecoder

SETTINGS = {"topic": "other", "within": "1h"}


def test_the_rule_is_unchecked_without_a_gate(tmp_path):
    rules = compile_rules(
        {"fields": {"ref": {"type": "string", "exists_in": SETTINGS, "when": "ref <> 'skipped'"}}}, Path()
    )
    verdicts = Judge(rules).judge([{"ref": "a"}, {"ref": "skipped"}, {}])
    assert [verdict.unchecked for verdict in verdicts] == [["ref.exists_in"], [], []]
    (tmp_path / "a.yaml").write_text("fields: {ref: {exists_in: {topic: other, within: 1h}}}")
    (tmp_path / "a.examples.yaml").write_text("examples: {orphan: {record: {ref: a}, fails: [ref.exists_in]}}")
    [result] = load_examples(tmp_path / "a.examples.yaml").run()
    assert (result["passed"], result["unchecked"]) == (True, ["ref.exists_in"])


@pytest.mark.parametrize("field_type", [{}, {"type": "integer"}, {"type": "number"}])
def test_a_value_has_one_digest_in_both_formats(tmp_path, field_type):
    (tmp_path / "a.avsc").write_text('{"type": "record", "name": "A", "fields": [{"name": "id", "type": "long"}]}')
    settings = SETTINGS | {"field": "id", "format": {"type": "avro", "schema": "a.avsc"}}
    rules = compile_rules({"fields": {"ref": {"exists_in": settings, **field_type}}}, tmp_path)
    verdicts = Engine(rules, JsonFormat()).evaluate_batch(Batch([b'{"ref": 3}']))
    [lookups] = extract_lookups(rules.reference_rules, verdicts, 5)
    avro_format = open_referenced_format(JsonSettings(), Connections(), lookups.reference)
    values = ValueDecoder(lookups.reference, avro_format).decode_values(Batch([b"\xff", b"\x06", None]))
    assert (values.rows.tolist(), values.digests.tobytes()) == ([1], lookups.values.digests.tobytes())


def test_a_key_counts_even_if_its_value_does_not_decode():
    rules = compile_rules({"fields": {"ref": {"type": "string", "exists_in": SETTINGS | {"field": "$key"}}}}, Path())
    verdicts = Engine(rules, JsonFormat()).evaluate_batch(Batch([b'{"ref": "a"}']))
    [lookups] = extract_lookups(rules.reference_rules, verdicts, 5)
    values = ValueDecoder(lookups.reference, JsonFormat()).decode_values(Batch([None, b"\xff"], keys=[b"a", b"a"]))
    assert (values.rows.tolist(), values.digests.tobytes()) == ([1], lookups.values.digests.tobytes())


@pytest.mark.parametrize(("own_path", "referenced_path"), [("id", "$key"), ("$key", "id"), ("id", "$headers.id")])
@pytest.mark.parametrize(
    ("field_type", "ids"),
    [({}, [3, 2**60 + 1, "4", "é/", 'a"', "a"]), ({"type": "number"}, [3, 3.5]), ({"type": "integer"}, [3, 4])],
)
def test_a_value_matches_its_text_in_a_key_or_header(own_path, referenced_path, field_type, ids):
    settings = {"exists_in": SETTINGS | {"field": referenced_path}, **field_type}
    rules, texts = compile_rules({"fields": {own_path: settings}}, Path()), [str(value).encode() for value in ids]
    payloads = [json.dumps({"id": value}).encode() for value in ids]
    batch = Batch(payloads, keys=texts, headers=[[("id", text)] for text in texts])
    [lookups] = extract_lookups(rules.reference_rules, Engine(rules, JsonFormat()).evaluate_batch(batch), 5)
    digests = ValueDecoder(lookups.reference, JsonFormat()).decode_values(batch).digests.tolist()
    assert (lookups.values.digests.tolist(), len(set(digests))) == (digests, len(ids))


def load_masked_pipeline(directory, impression_mask, click_mask=None, topic="impressions.clean", source="clicks"):
    click_field = {"exists_in": SETTINGS | {"topic": topic}} | ({"mask": click_mask} if click_mask else {})
    gates = {"impressions": ("impressions", {"mask": impression_mask}), "clicks": (source, click_field)}
    for gate, (source_topic, field) in gates.items():
        topics = {"source": source_topic, "clean": f"{gate}.clean", "quarantine": f"{gate}.quarantine"}
        (directory / f"{gate}-rules.yaml").write_text(json.dumps({"fields": {"id": {"type": "string", **field}}}))
        (directory / f"{gate}.yaml").write_text(json.dumps({"gate": gate, "rules": f"{gate}-rules.yaml", **topics}))
    return load_topologies(directory / f"{gate}.yaml" for gate in gates)


def test_a_reference_to_a_field_that_another_gate_masks_is_refused(tmp_path):
    with pytest.raises(StreamdqError, match="'impressions' has 'mask: hash' on id; add 'mask: hash' to id, or refer"):
        load_masked_pipeline(tmp_path, "hash")
    with pytest.raises(StreamdqError, match=r"cannot find id in impressions\.clean, .* on id; refer to impressions$"):
        load_masked_pipeline(tmp_path, "remove", "hash")
    assert len(load_masked_pipeline(tmp_path, "hash", "hash")) == 2
    assert len(load_masked_pipeline(tmp_path, "hash", source="impressions.clean")) == 2
    assert len(load_masked_pipeline(tmp_path, "remove", topic="impressions")) == 2


@pytest.mark.parametrize("field_type", [{}, {"type": "string"}])
def test_a_masked_field_matches_its_value_and_its_hash(monkeypatch, field_type):
    monkeypatch.setenv("STREAMDQ_MASK_KEY", "0123456789abcdef" * 2)
    rules = compile_rules({"fields": {"ref": {"exists_in": SETTINGS, "mask": "hash", **field_type}}}, Path())
    source = Batch(
        [b'{"ref": "a"}', b'{"ref": "%s"}' % (b"f" * 64)], "in", [0, 1], [0, 0], [5, 5], [None] * 2, [None] * 2
    )
    verdicts = Engine(rules, JsonFormat()).evaluate_batch(source)
    [lookups] = extract_lookups(rules.reference_rules, verdicts, 5)
    assert verdicts.clean_batch.values[0] != source.values[0]
    for batch in (source, verdicts.clean_batch):
        values = ValueDecoder(lookups.reference, JsonFormat()).decode_values(batch)
        assert set(lookups.values.digests.tolist()) <= set(values.digests.tolist())


@pytest.mark.parametrize(
    ("path", "settings", "message"),
    [
        ("a[].id", SETTINGS, "neither field can be in a list"),
        ("id", SETTINGS | {"field": "a[].id"}, "neither field can be in a list"),
        ("id", {"topic": "other"}, "'within' is missing"),
        ("id", SETTINGS | {"wiat": "1s"}, "did you mean 'wait'"),
        ("id", SETTINGS | {"format": "jsn"}, "did you mean 'json'"),
    ],
)
def test_invalid_settings_are_refused(path, settings, message):
    with pytest.raises(ConfigError, match=message):
        compile_rules({"fields": {path: {"exists_in": settings}}}, Path())
