import json

import pytest
from confluent_kafka.schema_registry.json_schema import JSONSerializer

from streamdq.core.formats.base import Unwritable
from streamdq.formats.json.codec import JsonFormat
from tests.formats.support import decode_values, open_format, parse_changes
from tests.services.registry import bind_serializer


@pytest.mark.parametrize(
    ("original", "fixes", "expected"),
    [
        (b'{"a":1.50,"b":{"c":1E3,"d":0},"e":"\\u00e9"}', {"b.d": 2}, b'{"a":1.50,"b":{"c":1E3,"d":2},"e":"\\u00e9"}'),
        (b'{"a":null}', {"a.b": "x", "c": None}, b'{"a":{"b":"x"},"c":null}'),
        (b'{"a":[{"p":1,"q":1.0},{}]}', {"a[].p": 2, "none[].p": 2}, b'{"a":[{"p":2,"q":1.0},{"p":2}]}'),
        (b'{"a.b":1}', {"a.b": 2}, b'{"a.b":2}'),
    ],
)
def test_rewrite_preserves_the_encoding_of_other_values(original, fixes, expected):
    assert JsonFormat().rewrite(original, parse_changes(fixes)) == expected


@pytest.mark.parametrize(
    ("fixes", "reason"), [({"a.b": 1}, "not an object"), ({"a": float("nan")}, "NaN"), ({"$key": "k"}, "not part of")]
)
def test_rewrite_rejects_values_that_json_cannot_represent(fixes, reason):
    with pytest.raises(Unwritable, match=reason):
        JsonFormat().rewrite(b'{"a":1}', parse_changes(fixes))


def test_framing_is_configured_and_never_auto_detected(registry):
    schema = json.dumps({"title": "Event", "type": "object"})
    serializer = JSONSerializer(schema, registry.create_client(), conf={"subject.name.strategy.type": "TOPIC"})
    values = [bind_serializer(serializer)({"a": 1}), b'{"a":1}']
    framed = decode_values(open_format({"type": "json", "framing": "registry"}, registry), values)
    unframed = decode_values(open_format("json"), values)
    assert framed[0] == unframed[1] == {"a": 1}
    assert "magic byte" in framed[1] and "not a JSON object" in unframed[0]
