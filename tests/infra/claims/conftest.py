import pytest
import redis

from tests.infra.claims.fake_kafka import FakeKafka


@pytest.fixture
def client(module_redis_server):
    with redis.Redis.from_url(module_redis_server.url) as client:
        client.flushall()
        yield client


@pytest.fixture
def fake_kafka(monkeypatch):
    return FakeKafka(monkeypatch)
