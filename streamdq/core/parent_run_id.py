"""An orchestrator's identifier for one of its runs: NAMESPACE/JOB/RUN_ID."""

import uuid
from contextlib import suppress

from streamdq.core.errors import StreamdqError

_MAX_CHARACTERS = 2000


def parse_parent_run_id(text: str, parameter_name: str = "a parent run") -> tuple[str, str, str]:
    """The namespace may be a URL with slashes, so `text` is split from the right."""
    with suppress(ValueError):
        namespace, job, run_id = text.rsplit("/", 2)
        if namespace and job and len(text) <= _MAX_CHARACTERS and text.isprintable():
            return namespace, job, str(uuid.UUID(run_id))
    raise StreamdqError(f"{parameter_name} must be NAMESPACE/JOB/RUN_ID, where the id is a UUID")
