"""Fetches schemas from the registry, with a rate limit that records with invalid schema ids cannot exceed.

A missing schema is cached only for the current batch: a producer registers its schema before it writes, so only a
response received after a record was read can fail that record. The rate limit therefore delays the batch instead.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from time import monotonic, sleep

from streamdq.formats.binary import InvalidSchemaError
from streamdq.infra.registry import RegisteredSchema, RegistryClient, SchemaId, SchemaReference

MAX_MISSES_PER_SECOND = 20
LISTING_MISS_THRESHOLD = 5
MAX_REFERENCES = 200
MAX_VERSIONS = 100  # the newest of a subject, whose aliases apply
_MAX_CACHED_VERSIONS = 1000


@dataclass(frozen=True)
class WriterSchema:
    text: str
    references: dict[str, str]  # schema texts by name, in dependency order
    fetch_versions: Callable[[], list[WriterSchema]] = list  # of its subjects; raises `Unavailable`


class SchemaFetcher:
    def __init__(self, registry: RegistryClient, schema_type: str, query: Mapping[str, str]) -> None:
        self._registry, self._schema_type, self._query = registry, schema_type, query
        self._fetched_ids: set[SchemaId] = set()
        self._missing_ids: set[SchemaId] | None = None  # in this batch; None outside one
        self._listed_ids: set[SchemaId] | None = None
        self._bucket_refill_time = 0.0
        self._get_version = lru_cache(_MAX_CACHED_VERSIONS)(self._fetch_version)  # a version never changes

    def begin_batch(self) -> None:
        self._missing_ids, self._listed_ids = set(), None

    def get(self, schema_id: SchemaId) -> WriterSchema | None:
        """Return None if the registry has no such schema. Raises `InvalidSchemaError` or `Unavailable`."""
        if self._is_known_missing(schema_id):
            return None
        if (registered_schema := self._registry.fetch_schema(schema_id, self._query)) is None:
            self._record_miss(schema_id)
            return None
        self._fetched_ids.add(schema_id)
        return replace(self._resolve_schema(registered_schema), fetch_versions=partial(self._fetch_versions, schema_id))

    def _fetch_versions(self, schema_id: SchemaId) -> list[WriterSchema]:
        versions = [
            self._get_version(subject, version)
            for subject, version_numbers in self._registry.list_versions(schema_id).items()
            for version in version_numbers[-MAX_VERSIONS:]
        ]
        return list(filter(None, versions))

    def _fetch_version(self, subject: str, version: int) -> WriterSchema | None:
        with suppress(InvalidSchemaError):
            if schema := self._registry.fetch_referenced_schema(SchemaReference("", subject, version), self._query):
                return self._resolve_schema(schema)
        return None

    def _resolve_schema(self, registered_schema: RegisteredSchema) -> WriterSchema:
        if (schema_type := registered_schema.schema_type or "AVRO") != self._schema_type:
            raise InvalidSchemaError(f"it is of type {schema_type}, not {self._schema_type}")
        references: dict[str, str] = {}
        self._add_references(registered_schema, references, set())
        return WriterSchema(registered_schema.schema, references)

    def fetch_latest_id(self, subject: str) -> int | None:
        return self._registry.fetch_latest_id(subject)

    def _add_references(self, schema: RegisteredSchema, texts: dict[str, str], visited: set[SchemaReference]) -> None:
        for reference in schema.references or ():
            if reference in visited:
                continue
            visited.add(reference)
            if len(visited) > MAX_REFERENCES:
                raise InvalidSchemaError(f"it has more than {MAX_REFERENCES} references")
            if (referenced_schema := self._registry.fetch_referenced_schema(reference, self._query)) is None:
                message = f"it refers to version {reference.version} of {reference.subject}, which is gone"
                raise InvalidSchemaError(message)
            self._add_references(referenced_schema, texts, visited)
            texts[reference.name] = referenced_schema.schema

    def _is_known_missing(self, schema_id: SchemaId) -> bool:
        if isinstance(schema_id, int) and schema_id >= 2**31:  # the registry's ids are signed
            return True
        is_unlisted = self._listed_ids is not None and schema_id not in self._listed_ids
        return is_unlisted or schema_id in (self._missing_ids or ())

    def _record_miss(self, schema_id: SchemaId) -> None:
        self._throttle_requests(1 / MAX_MISSES_PER_SECOND)
        if self._missing_ids is None:
            return
        self._missing_ids.add(schema_id)
        if len(self._missing_ids) == LISTING_MISS_THRESHOLD:
            self._throttle_requests(1)
            listed_ids = self._registry.list_schema_ids()
            # A listing that lacks an already fetched schema is incomplete, so it cannot prove that an id is missing.
            self._listed_ids = listed_ids if listed_ids and self._fetched_ids <= listed_ids else None

    def _throttle_requests(self, cost_seconds: float) -> None:
        """Take `cost_seconds` from a token bucket that refills in real time and has a capacity of 2 seconds."""
        now = monotonic()
        self._bucket_refill_time = max(self._bucket_refill_time, now) + cost_seconds
        sleep(max(self._bucket_refill_time - now - 2, 0))
