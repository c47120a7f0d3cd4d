"""The snapshot from which a child process builds the record path of its parent."""

import json
import pickle
import shutil

import pytest

from streamdq.config.topology import TopologySnapshot, load_topology, reload_rules
from streamdq.core.batch import Batch
from streamdq.core.engine import Engine
from streamdq.core.errors import StreamdqError
from streamdq.infra import metrics
from streamdq.infra.connections import Connections
from streamdq.worker import reload

AVRO_SCHEMA = json.dumps({"type": "record", "name": "Order", "fields": [{"name": "shop", "type": "string"}]})
FILES = {
    "rules.yaml": "fields: {shop: {in_file: shops.txt}}\nchecks: {shape: {json_schema: root.json}}",
    "shops.txt": "a\n",
    "root.json": '{"$ref": "part.json"}',
    "part.json": '{"type": "object"}',
    "order.avsc": AVRO_SCHEMA,
    "order.proto": 'syntax = "proto3"; import "part.proto"; message Order { string shop = 1; Part part = 2; }',
    "part.proto": 'syntax = "proto3"; message Part {}',
}


def write_topology(directory, format_type="avro", schema="order.avsc"):
    directory.mkdir()
    settings = {"gate": "snapshot", "source": "orders", "rules": "rules.yaml"}
    settings["format"] = {"type": format_type, "schema": schema}
    for name, text in (FILES | {"gate.yaml": json.dumps(settings)}).items():
        (directory / name).write_text(text)
    return directory / "gate.yaml"


@pytest.mark.parametrize(
    ("format_type", "schema", "prefix"), [("avro", "order.avsc", b"\x02"), ("protobuf", "order.proto", b"\n\x01")]
)
def test_a_snapshot_gives_the_same_verdicts_without_the_files(tmp_path, format_type, schema, prefix):
    path = write_topology(tmp_path / "config", format_type, schema)
    topology = load_topology(path)
    (path.parent / "shops.txt").write_text("b\n")
    snapshots = [TopologySnapshot.from_topology(entry) for entry in (topology, reload_rules(topology, None))]
    shutil.rmtree(path.parent)
    for snapshot, expected_failures in zip(snapshots, ([False, True], [True, False]), strict=True):
        copy = pickle.loads(pickle.dumps(snapshot)).load_topology(Connections())
        verdicts = Engine(copy.rules, copy.format.open(Connections())).evaluate_batch(
            Batch([prefix + b"a", prefix + b"b"])
        )
        assert verdicts.compute_rejected_mask().tolist() == expected_failures


def test_a_snapshot_never_loads_other_rules_through_a_changed_symbolic_link(tmp_path):
    for name in ("old", "new"):
        write_topology(tmp_path / name)
    (tmp_path / "new/part.json").write_text('{"type": "array"}')
    (link := tmp_path / "current").symlink_to("old")
    snapshot = TopologySnapshot.from_topology(load_topology(link / "gate.yaml"))
    link.unlink()
    link.symlink_to("new")
    assert snapshot.load_topology(Connections()).rules.fingerprint == snapshot.fingerprint
    snapshot.rule_files.clear()
    with pytest.raises(StreamdqError, match=f"not {snapshot.fingerprint}"):
        snapshot.load_topology(Connections())


def test_a_changed_schema_file_is_reported_as_needing_a_restart(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(reload, "_DEBOUNCE_SECONDS", 0)
    path = write_topology(tmp_path / "config")
    reloader = reload.Reloader(load_topology(path), Connections(), lambda topology: None)
    (path.parent / "order.avsc").write_text(AVRO_SCHEMA.replace("shop", "store"))
    reloader.check_for_changes()
    assert "order.avsc has changed, which takes effect only after a restart" in caplog.text
    assert metrics.RESTART_NEEDED.labels("snapshot")._value.get() == 1
