import pytest

from streamdq.core.errors import StreamdqError
from streamdq.infra.connections import Connections
from streamdq.infra.redis.connection import validate_redis_url


def load_kafka_properties(directory, text):
    path = directory / "kafka.properties"
    path.write_text(text)
    return Connections(kafka="kafka:9092", kafka_config=str(path)).kafka_properties()


def test_an_interpolated_secret_is_one_value_regardless_of_content(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", " a=b\nc=${D} ")
    kafka_properties = load_kafka_properties(tmp_path, "sasl.password=${SECRET}\nclient.id=$${SECRET}")
    assert kafka_properties == {
        "sasl.password": " a=b\nc=${D} ",
        "client.id": "${SECRET}",
        "bootstrap.servers": "kafka:9092",
    }


def test_an_unset_variable_is_reported_with_its_line(tmp_path):
    with pytest.raises(StreamdqError, match=r"properties:2: the environment variable NEVER_SET is not set"):
        load_kafka_properties(tmp_path, "# a comment\nsasl.password=${NEVER_SET}")


@pytest.mark.parametrize(
    "url",
    ["redis://u:12/hush@h", "redis://u:12#hush@h", "redis://u:hush/@h", "hush:6379", "redis://:hush@h?ssl_ca_certs=x"],
)
def test_an_invalid_redis_url_is_rejected_without_quoting_it(url):
    with pytest.raises(StreamdqError, match="Redis") as exc_info:
        validate_redis_url(url)
    assert "hush" not in str(exc_info.value)
