import json
import subprocess
import sys

import pytest

from streamdq.core.errors import ConfigError
from streamdq.formats.settings import parse_format_settings
from tests.formats.support import build_record_schema, decode_values, open_format


@pytest.fixture
def schema_directory(tmp_path):
    (tmp_path / "money.avsc").write_text(json.dumps(build_record_schema("Money", cents="long")))
    (tmp_path / "sale.avsc").write_text(json.dumps(build_record_schema(total="Money")))
    (tmp_path / "broken.proto").write_text('syntax = "proto3"; message {')
    return tmp_path


def test_a_local_schema_needs_no_registry(schema_directory):
    settings = {"type": "avro", "schema": "sale.avsc", "references": ["money.avsc"]}
    record_format = open_format(settings, base_directory=schema_directory)
    assert decode_values(record_format, [b"\2"]) == [{"total": {"cents": 1}}]


@pytest.mark.parametrize(
    ("settings", "key_path", "message"),
    [
        ("avor", (), "did you mean 'avro'"),
        ({"schema": "money.avsc"}, (), "`type`"),
        ({"type": "avro", "shema": "x"}, ("shema",), "did you mean 'schema'"),
        ({"type": "avro", "framing": "none"}, ("framing",), "need a `schema` file"),
        ({"type": "avro", "framing": "registry", "schema": "money.avsc"}, ("schema",), "the registry's schemas"),
        ({"type": "avro", "schema": "missing.avsc"}, ("schema",), "No such file"),
        ({"type": "avro", "schema": "sale.avsc"}, ("schema",), "unknown type 'Money'"),
        ({"type": "avro", "schema": "broken.proto"}, ("schema",), "not an Avro schema"),
        ({"type": "protobuf", "schema": "broken.proto"}, ("schema",), "Expected message name"),
        ({"type": "protobuf", "schema": "money.avsc"}, ("schema",), "nor a descriptor set"),
    ],
)
def test_invalid_format_settings_are_detected_offline(schema_directory, settings, key_path, message):
    with pytest.raises(ConfigError, match=message) as exc_info:
        parse_format_settings(settings, schema_directory)
    assert exc_info.value.key_path == key_path


def test_without_protobuf_the_error_names_the_extra():
    program = (
        "import sys; sys.modules['google'] = None\n"
        "from streamdq.formats.settings import parse_format_settings\n"
        "parse_format_settings('avro', None); parse_format_settings('protobuf', None)"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("pip install 'streamdq[protobuf]'\n")
