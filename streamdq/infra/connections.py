"""The addresses and client settings of Kafka, Redis and the schema registry."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from streamdq.core.errors import ConfigError, StreamdqError
from streamdq.infra.interpolation import interpolate_variables


@dataclass(frozen=True)
class Connections:
    """Each setting has an environment variable, such as STREAMDQ_KAFKA_CONFIG, and a flag, such as --kafka-config."""

    kafka: str | None = None  # bootstrap servers
    kafka_config: str | None = None  # a librdkafka properties file
    redis: str | None = field(default=None, repr=False)  # a URL, which may hold a password
    registry: str | None = field(default=None, repr=False)  # comma-separated URLs, which may hold a password
    registry_config: str | None = None  # a properties file

    @classmethod
    def from_environment(cls, **overrides: str | None) -> Self:
        names = [setting.name for setting in fields(cls)]
        return cls(**{name: overrides.get(name) or os.environ.get(f"STREAMDQ_{name.upper()}") for name in names})

    def kafka_properties(self) -> dict[str, str]:
        properties = _read_properties(Path(self.kafka_config)) if self.kafka_config else {}
        if self.kafka:
            properties["bootstrap.servers"] = self.kafka
        if "bootstrap.servers" not in properties:
            raise StreamdqError("no Kafka address is configured. Set STREAMDQ_KAFKA or --kafka, such as localhost:9092")
        return properties

    def redis_url(self) -> str:
        if not self.redis:
            raise StreamdqError("these rules need Redis. Set STREAMDQ_REDIS or --redis, such as redis://localhost:6379")
        return self.redis

    def registry_properties(self) -> dict[str, str]:
        properties = _read_properties(Path(self.registry_config)) if self.registry_config else {}
        if self.registry:
            properties["url"] = self.registry
        if "url" not in properties:
            hint = "Set STREAMDQ_REGISTRY or --registry, such as http://localhost:8081"
            raise StreamdqError(f"this format needs a schema registry. {hint}")
        return properties


def _read_properties(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise StreamdqError(f"{path}: {getattr(error, 'strerror', 'not UTF-8 text')}") from None
    properties = {}
    for line_number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith(("#", "!")):
            name, separator, value = line.partition("=")
            if not separator:
                raise StreamdqError(f"{path}:{line_number}: expected name=value")
            try:
                properties[name.strip()] = interpolate_variables(value.strip())
            except ConfigError as error:
                raise StreamdqError(f"{path}:{line_number}: {error}") from None
    return properties
