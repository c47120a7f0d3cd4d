"""A local server for the part of the Schema Registry's API that streamdq and confluent-kafka's serializers use.

with run_registry() as registry:
    serialize = registry.create_avro_serializer(SCHEMA)
    registry.status = 503
"""

import json
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override
from urllib.parse import parse_qsl, unquote, urlsplit

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.services.server import HOST


class Registry:
    """Protobuf schemas are kept as they are registered, which confluent-kafka does as serialized descriptors."""

    def __init__(self, tls=None):
        self.status = None  # when set, the HTTP status of every response
        self.version_listing_status = None  # when set, the HTTP status of the list of a subject's versions
        self.delay_seconds = 0
        self.authorization = None  # when set, the header that every request must have
        self.supports_schema_listing = self.has_guids = True
        self.requests = []  # the path of each GET
        self._tls, self._port, self._server = tls, 0, None
        self._schemas, self._subjects = [], {}

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://{HOST}:{self._port}"

    def start(self):
        """A restart keeps the port and the schemas."""
        self._server = ThreadingHTTPServer((HOST, self._port), _Handler)
        self._server.registry, self._port = self, self._server.server_port
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    def register_schema(self, subject, schema, schema_type="AVRO", references=()):
        """Return the version, with its `id` and `guid`. `schema` is text, or JSON as Python values."""
        content = {"schema": schema if isinstance(schema, str) else json.dumps(schema)}
        content |= {"schemaType": schema_type} if schema_type != "AVRO" else {}
        content |= {"references": list(references)} if references else {}
        if content not in self._schemas:
            self._schemas.append(content)
        schema_id, versions = self._schemas.index(content) + 1, self._subjects.setdefault(subject, [])
        if all(version["id"] != schema_id for version in versions):
            guid = str(uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(content)))
            version_number = len(versions) + 1
            versions.append({"subject": subject, "version": version_number, "id": schema_id, "guid": guid, **content})
        return next(version for version in versions if version["id"] == schema_id)

    def create_client(self):
        return SchemaRegistryClient({"url": self.url})

    def create_avro_serializer(self, schema, topic="topic", references=(), **settings):
        """Return a function that serializes a record, and appends any headers to its optional `headers` list."""
        text = schema if isinstance(schema, str) else json.dumps(schema)
        settings = {"subject.name.strategy.type": "TOPIC", **settings}
        serializer = AvroSerializer(self.create_client(), Schema(text, "AVRO", list(references)), conf=settings)
        return bind_serializer(serializer, topic)

    def handle_request(self, method, path, query, body):
        versions = [version for subject in self._subjects.values() for version in subject]
        match method, *path:
            case "GET", "schemas", "types":
                return 200, ["AVRO", "JSON", "PROTOBUF"]
            case "GET", "schemas" if self.supports_schema_listing:
                return 200, versions[int(query.get("offset", 0)) :][: int(query.get("limit", 1000))]
            case "GET", "schemas", "ids" | "guids" as id_type, requested if id_type == "ids" or self.has_guids:
                matches = (version for version in versions if str(version[id_type[:-1]]) == requested)
                return _build_version_response(matches, 40403, query)
            case "GET", "schemas", "guids", guid, "ids" if self.has_guids:
                return 200, [{"context": ".", "id": version["id"]} for version in versions if version["guid"] == guid]
            case "GET", "schemas", "ids", requested, "versions":
                matches = (version for version in versions if str(version["id"]) == requested)
                return 200, [{"subject": version["subject"], "version": version["version"]} for version in matches]
            case "GET", "subjects", subject, "versions":
                if self.version_listing_status:
                    return self.version_listing_status, {"error_code": self.version_listing_status}
                return 200, [version["version"] for version in self._subjects[subject]]
            case "GET", "subjects", subject, "versions", requested:
                newest_first = reversed(self._subjects.get(subject, []))
                matches = (version for version in newest_first if requested in ("latest", str(version["version"])))
                return _build_version_response(matches, 40402, query)
            case "POST", "subjects", subject, "versions":
                schema_type = body.get("schemaType", "AVRO")
                return 200, self.register_schema(subject, body["schema"], schema_type, body.get("references"))
            case "POST", "subjects", subject:
                matches = (entry for entry in self._subjects.get(subject, []) if entry["schema"] == body["schema"])
                return _build_version_response(matches, 40403)
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


def bind_serializer(serializer, topic="topic"):
    return lambda record, headers=None: serializer(record, SerializationContext(topic, MessageField.VALUE, headers))


@contextmanager
def run_registry(tls=None):
    """`tls` is a server's `ssl.SSLContext`."""
    registry = Registry(tls)
    registry.start()
    try:
        yield registry
    finally:
        registry.stop()


def _build_version_response(versions, error_code, query=None):
    for version in versions:
        if version.get("schemaType") == "PROTOBUF" and query is not None and query.get("format") != "serialized":
            return 200, version | {"schema": 'syntax = "proto3";'}  # a real registry gives the file's text
        return 200, version
    return 404, {"error_code": error_code, "message": "Not found"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.registry.requests.append(self.path)
        self._send_json_response(None)

    def do_POST(self):
        self._send_json_response(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _send_json_response(self, body):
        registry, url = self.server.registry, urlsplit(self.path)
        time.sleep(registry.delay_seconds)
        is_authorized = registry.authorization in (None, self.headers["Authorization"])
        if status := registry.status or (None if is_authorized else 401):
            response_body = {"error_code": status, "message": "Refused"}
        else:
            path = list(map(unquote, url.path.strip("/").split("/")))
            status, response_body = registry.handle_request(self.command, path, dict(parse_qsl(url.query)), body)
        content = json.dumps(response_body).encode()
        with suppress(OSError):  # the client may have timed out
            self.send_response(status)
            self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    @override
    def log_message(self, *_):
        pass
