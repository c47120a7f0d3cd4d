"""Settings that name a topic, or become part of a topic's name."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field


def _validate_kafka_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name) or name in (".", ".."):
        raise ValueError("may hold only letters, digits, '.', '_' and '-'")
    return name


TopicName = Annotated[str, Field(max_length=249), AfterValidator(_validate_kafka_name)]
GateName = Annotated[str, Field(max_length=100), AfterValidator(_validate_kafka_name)]
