"""Names topics, files and SQL tables as OpenLineage datasets."""

import os
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from streamdq.core.urls import redact_url
from streamdq.infra.connections import Connections
from streamdq.sinks.lineage.model import Dataset
from streamdq.sinks.lineage.settings import Catalogue

# OpenLineage's scheme and the default port, by SQLAlchemy dialect.
_DATABASES = {
    "postgresql": ("postgres", 5432),
    "mysql": ("mysql", 3306),
    "mariadb": ("mysql", 3306),
    "mssql": ("sqlserver", 1433),
    "oracle": ("oracle", 1521),
}


def build_source_dataset(
    text: str, catalogue: Catalogue, connections: Connections, table: str | None, check: str
) -> Dataset:
    text = redact_url(text)
    scheme, _, location = text.partition(":")
    if scheme == "kafka":
        return build_topic_datasets(catalogue, connections, {"source": location or "?"})["source"]
    if scheme == "sql":
        return _build_sql_dataset(location, table, check)
    return Dataset("file", "stdin") if text == "-" else build_file_dataset(Path(text))


def build_topic_datasets(
    catalogue: Catalogue, connections: Connections, names: Mapping[str, str | None]
) -> dict[str, Dataset]:
    server = connections.kafka_properties()["bootstrap.servers"].split(",")[0].strip().rpartition("://")[2]
    namespace = catalogue.kafka_namespace or f"kafka://{server}{'' if ':' in server else ':9092'}"
    return {role: Dataset(namespace, name) for role, name in names.items() if name}


def build_file_dataset(path: Path) -> Dataset:
    return Dataset("file", os.path.abspath(path))  # noqa: PTH100 - `resolve` would follow links, which change


def _build_sql_dataset(url: str, table: str | None, check_name: str) -> Dataset:
    scheme, _, location = url.partition("://")
    dialect = scheme.partition("+")[0]
    if dialect == "sqlite":
        return build_file_dataset(Path(location[1:]))
    dialect, port = _DATABASES.get(dialect, (dialect, None))
    try:
        url_parts = urlsplit(f"//{location}")
        host, port, database = url_parts.hostname or "localhost", url_parts.port or port, url_parts.path.strip("/")
    except ValueError:  # the run reports the invalid URL
        return Dataset("sql", table or check_name)
    address = f"{host}:{port}" if port else host
    return Dataset(f"{dialect}://{address}" if location else "sql", table or f"{database}.{check_name}")
