import base64
import ssl
from uuid import UUID

import pytest
import trustme
from confluent_kafka.schema_registry import SchemaReference, header_schema_id_serializer

from streamdq.core.errors import StreamdqError, Unavailable
from streamdq.formats import schemas
from tests.formats.support import build_record_schema, decode_values, evaluate_values, open_format, parse_changes
from tests.services.registry import run_registry

OLD_SCHEMA = build_record_schema(price="int")
NEW_SCHEMA = build_record_schema(currency="string", price="double")
FIRST_SCHEMA_VALUE = b"\0\0\0\0\1\2"  # {"price": 1}, if OLD_SCHEMA has schema id 1


@pytest.fixture
def sleep_durations(monkeypatch):
    durations_seconds = []
    monkeypatch.setattr(schemas, "sleep", durations_seconds.append)
    return durations_seconds


def encode_with_schema_id(schema_id):
    return b"\0" + schema_id.to_bytes(4) + b"\2"


def open_configured_format(registry, directory, settings):
    """Open the Avro format with `settings` in its registry properties file."""
    path = directory / "registry.properties"
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return open_format("avro", registry, registry_config=str(path))


def test_each_record_in_a_batch_is_decoded_with_its_writer_schema(registry):
    old_serializer = registry.create_avro_serializer(OLD_SCHEMA)
    new_serializer = registry.create_avro_serializer(NEW_SCHEMA)
    values = [
        old_serializer({"price": 1}),
        new_serializer({"currency": "BTC", "price": -1.5}),
        old_serializer({"price": -1}),
    ] * 10
    rules = "fields: {price: {min: 0}, currency: {one_of: [USD]}}"
    record_messages = evaluate_values(open_format("avro", registry), rules, values)
    assert list(map(sorted, record_messages)) == [[], ["currency.one_of", "price.min"], ["price.min"]] * 10
    assert [registry.requests.count(f"/schemas/ids/{schema_id}") for schema_id in (1, 2)] == [1, 1]


def test_references_are_followed_even_from_a_union_of_event_types(registry):
    registry.register_schema("shared/money", build_record_schema("Money", cents="long"))
    money = {"name": "Money", "subject": "shared/money", "version": 1}
    for name in ("Sale", "Refund"):
        registry.register_schema(name, build_record_schema(name, **{name.lower(): "Money"}), references=[money])
    sale = registry.create_avro_serializer(build_record_schema(total="Money"), references=[SchemaReference(**money)])
    events = [{"name": name, "subject": name, "version": 1} for name in ("Sale", "Refund")]
    union = registry.register_schema("events", ["Sale", "Refund"], references=events)
    values = [sale({"total": {"cents": 5}}), b"\0" + union["id"].to_bytes(4) + b"\2\4"]
    assert decode_values(open_format("avro", registry), values) == [{"total": {"cents": 5}}, {"refund": {"cents": 2}}]


def test_ids_and_guids_are_read_from_a_prefix_or_the_header_and_kept_by_rewrite(registry):
    record_format = open_format("avro", registry)
    serializer = registry.create_avro_serializer(OLD_SCHEMA, **{"schema.id.serializer": header_schema_id_serializer})
    guid_headers = []
    unframed_value = serializer({"price": 1}, guid_headers)
    guid = b"\1" + UUID(registry.register_schema("topic-value", OLD_SCHEMA)["guid"]).bytes
    values = [FIRST_SCHEMA_VALUE, guid + unframed_value, unframed_value, unframed_value]
    headers = [None, [("a", None)], guid_headers, [("__value_schema_id", FIRST_SCHEMA_VALUE[:5])]]
    assert decode_values(record_format, values, headers) == [{"price": 1}] * 4
    for value, record_headers in zip(values, headers, strict=True):
        assert record_format.rewrite(value, parse_changes({"price": 2}), record_headers) == value[:-1] + b"\4"


def test_invalid_framing_and_invalid_schemas_fail_only_their_record(registry):
    registry.register_schema("a", OLD_SCHEMA)
    registry.register_schema("b", {"type": "object"}, "JSON")
    registry.register_schema("c", "{")
    missing_reference = {"name": "Missing", "subject": "missing", "version": 1}
    registry.register_schema("d", build_record_schema(a="Missing"), references=[missing_reference])
    cases = {
        b"": "magic byte",
        b"\7" + FIRST_SCHEMA_VALUE[1:]: "magic byte",
        b"\0\0": "cut short",
        FIRST_SCHEMA_VALUE + b"x": "1 bytes follow",
        encode_with_schema_id(2): "of type JSON, not AVRO",
        encode_with_schema_id(3): "not an Avro schema",
        encode_with_schema_id(4): "which is gone",
        encode_with_schema_id(99): "no schema 99",
        encode_with_schema_id(2**32 - 1): "no schema 4294967295",
        b"\1" + b"\7" * 17: "no schema 07070707-",
    }
    *reasons, valid_document = decode_values(open_format("avro", registry), [*cases, FIRST_SCHEMA_VALUE])
    assert valid_document == {"price": 1}
    assert all(expected_text in reason for expected_text, reason in zip(cases.values(), reasons, strict=True)), reasons


def test_a_guid_fails_decode_when_the_registry_lacks_guid_support(registry):
    registry.has_guids = False
    assert "no schema" in decode_values(open_format("avro", registry), [b"\1" * 18])[0]


def test_many_unknown_ids_need_few_requests_and_known_ids_still_resolve(registry, sleep_durations):
    registry.register_schema("a", OLD_SCHEMA)
    values = [*map(encode_with_schema_id, range(1000, 11_000)), FIRST_SCHEMA_VALUE]
    *decode_errors, last_document = decode_values(open_format("avro", registry), values)
    assert last_document == {"price": 1} and all("no schema" in reason for reason in decode_errors)
    assert len(registry.requests) < 10


def test_unknown_id_lookups_are_rate_limited_without_schema_listing(registry, sleep_durations, monkeypatch):
    monkeypatch.setattr(schemas, "monotonic", lambda: sum(sleep_durations))
    registry.register_schema("a", OLD_SCHEMA)
    registry.supports_schema_listing = False
    values = [*map(encode_with_schema_id, range(100, 200)), FIRST_SCHEMA_VALUE]
    assert decode_values(open_format("avro", registry), values)[-1] == {"price": 1}
    assert sum(sleep_durations) >= 100 / schemas.MAX_MISSES_PER_SECOND - 2


@pytest.mark.parametrize("unknown_id_count", [0, 50])
def test_a_schema_registered_later_is_found_immediately(registry, sleep_durations, unknown_id_count):
    record_format = open_format("avro", registry)
    registry.register_schema("a", NEW_SCHEMA)
    schema_ids = [*range(100, 100 + unknown_id_count), *[2] * 99]
    assert "no schema 2" in decode_values(record_format, list(map(encode_with_schema_id, schema_ids)))[-1]
    assert len(registry.requests) < 10
    registry.register_schema("a", OLD_SCHEMA)
    assert decode_values(record_format, [encode_with_schema_id(2)]) == [{"price": 1}]


@pytest.mark.parametrize("status", [301, 401, 403, 404, 429, 500, 503, 200])
def test_an_unexpected_registry_response_raises_unavailable(registry, status):
    registry.register_schema("a", OLD_SCHEMA)
    record_format = open_format("avro", registry)
    registry.status = status
    with pytest.raises(Unavailable, match=f"registry: .*({status}|not a schema registry)"):
        decode_values(record_format, [FIRST_SCHEMA_VALUE])
    registry.status = None
    assert decode_values(record_format, [FIRST_SCHEMA_VALUE]) == [{"price": 1}]


def test_a_timeout_is_an_outage(registry, tmp_path):
    registry.delay_seconds = 1
    record_format = open_configured_format(registry, tmp_path, {"timeout": 0.05})
    with pytest.raises(Unavailable, match="timed out"):
        decode_values(record_format, [FIRST_SCHEMA_VALUE])


def test_a_retry_fails_over_to_the_next_server_and_cached_schemas_need_no_request(registry):
    registry.register_schema("a", OLD_SCHEMA)
    with run_registry() as failing_registry:
        failing_registry.status = 503
        record_format = open_format("avro", url=f"{failing_registry.url},{registry.url}")
        with pytest.raises(Unavailable):
            decode_values(record_format, [FIRST_SCHEMA_VALUE])
    assert decode_values(record_format, [FIRST_SCHEMA_VALUE]) == [{"price": 1}]
    registry.stop()
    assert decode_values(record_format, [FIRST_SCHEMA_VALUE]) == [{"price": 1}]


def test_credentials_are_sent_and_never_shown(registry, tmp_path):
    registry.register_schema("a", OLD_SCHEMA)
    registry.authorization = "Basic " + base64.b64encode(b"me:s3cret@").decode()
    url_auth_format = open_format("avro", url=registry.url.replace("//", "//me:s3cret%40@"))
    file_auth_format = open_configured_format(registry, tmp_path, {"basic.auth.user.info": "me:s3cret@"})
    assert decode_values(url_auth_format, [FIRST_SCHEMA_VALUE]) == [{"price": 1}]
    assert decode_values(file_auth_format, [FIRST_SCHEMA_VALUE]) == [{"price": 1}]
    registry.authorization = "Bearer t0ken"
    bearer_auth_format = open_configured_format(registry, tmp_path, {"bearer.auth.token": "t0ken"})
    assert decode_values(bearer_auth_format, [FIRST_SCHEMA_VALUE]) == [{"price": 1}]
    registry.status = 503
    with pytest.raises(Unavailable) as exc_info:
        decode_values(url_auth_format, [encode_with_schema_id(9)])
    assert "s3cret" not in str(exc_info.value)


def test_tls_checks_the_server_and_presents_a_client_certificate(tmp_path):
    ca, server_context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(server_context)
    ca.configure_trust(server_context)
    server_context.verify_mode = ssl.CERT_REQUIRED
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("gate.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "gate.pem")
    ca_settings = {"ssl.ca.location": tmp_path / "ca.pem"}
    client_certificate_settings = {"ssl.certificate.location": tmp_path / "gate.pem"}
    with run_registry(server_context) as registry:
        registry.register_schema("a", OLD_SCHEMA)

        def decode_with_settings(settings):
            return decode_values(open_configured_format(registry, tmp_path, settings), [FIRST_SCHEMA_VALUE])

        assert decode_with_settings(ca_settings | client_certificate_settings) == [{"price": 1}]
        with pytest.raises(Unavailable, match="certificate verify failed"):
            decode_with_settings(client_certificate_settings)
        with pytest.raises(Unavailable):
            decode_with_settings(ca_settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set STREAMDQ_REGISTRY"),
        ({"url": "me:s3cret@localhost"}, "must be a URL"),
        ({"url": "http://localhost", "timeout": "soon"}, "number of seconds"),
        ({"url": "http://localhost", "ssl.ca.locaton": "x"}, "did you mean 'ssl.ca.location'"),
        ({"url": "http://localhost", "ssl.ca.location": "missing.pem"}, "ssl.ca.location: No such file"),
    ],
)
def test_invalid_connection_settings_are_rejected_at_startup(tmp_path, settings, message):
    with pytest.raises(StreamdqError, match=message) as exc_info:
        open_configured_format(None, tmp_path, settings)
    assert "s3cret" not in str(exc_info.value)


def test_the_engine_reads_the_schema_header_and_requests_an_unknown_id_once_per_batch(registry):
    registry.register_schema("a", OLD_SCHEMA)
    values = [b"\1", *[encode_with_schema_id(9)] * 50]
    headers = [[("__value_schema_id", FIRST_SCHEMA_VALUE[:5])], *[None] * 50]
    record_format = open_format("avro", registry)
    record_messages = evaluate_values(record_format, "fields: {price: {min: 0}}", values, headers=headers)
    assert list(map(list, record_messages)) == [["price.min"], *[["decode"]] * 50]
    assert len(registry.requests) == 2
