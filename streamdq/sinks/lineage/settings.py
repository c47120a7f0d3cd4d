"""Settings for the destination of OpenLineage events."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from streamdq.core.errors import ConfigError
from streamdq.core.kafka_names import TopicName
from streamdq.core.settings import Settings
from streamdq.core.units import DAY_MS, MINUTE_MS, SECOND_MS, Duration
from streamdq.sinks.http import HeaderValue, Url


class Catalogue(Settings):
    url: Url | None = None
    """The full URL that events are posted to, such as http://marquez:5000/api/v1/lineage."""
    api_key: HeaderValue | None = None
    """Sent as a bearer token."""
    topic: TopicName | None = None
    """Instead of url, a topic of the gate's cluster. If it is missing, it is created with one partition."""
    namespace: str = Field("streamdq", min_length=1, max_length=1000)
    """The namespace of jobs."""
    kafka_namespace: str | None = Field(None, min_length=1, max_length=1000)
    """The namespace of topics. By default, kafka:// and the first bootstrap server."""
    repository: str | None = Field(None, pattern=r"^https?://[A-Za-z0-9.:\[\]-]+(/[A-Za-z0-9._~%/-]*)?$")
    """The URL at which the parent of this file's directory can be browsed, without credentials."""
    revision: str | None = None
    """The commit that is deployed."""
    every: Annotated[Duration, Field(ge=SECOND_MS, le=DAY_MS)] = Field(default_factory=lambda: 5 * MINUTE_MS)
    """The interval between RUNNING events. The default is 5m."""

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.url is None) == (self.topic is None):
            raise ConfigError("give either url or topic")
        if self.api_key and not self.url:
            raise ConfigError("is only for url", ("api_key",))
        return self
