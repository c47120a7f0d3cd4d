"""Real Kafka and Redis for tests and benchmarks: containers where a Docker engine answers, else local processes."""

from tests.services.kafka import Kafka, run_kafka
from tests.services.redis import Redis, run_redis
from tests.services.server import ServiceUnavailableError

__all__ = ["Kafka", "Redis", "ServiceUnavailableError", "run_kafka", "run_redis"]
