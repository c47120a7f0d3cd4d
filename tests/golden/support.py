"""Runs streamdq in subprocesses, and compares its output with the files in `expected/`. Imports nothing of streamdq."""

import difflib
import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

GOLDEN_DIRECTORY = Path(__file__).parent
DATA_DIRECTORY = GOLDEN_DIRECTORY / "data"
STORED_FIXTURE = GOLDEN_DIRECTORY / "stored-0.1.0.json"
REPOSITORY = GOLDEN_DIRECTORY.parent.parent
TIMEOUT_SECONDS = 120
HOST = "127.0.0.1"
VIEWER_TOKEN, OPERATOR_TOKEN = "v" * 32, "o" * 32

# GOLDEN_CHECKOUT selects another checkout, with its own .venv, as the code under test.
CHECKOUT = Path(os.environ.get("GOLDEN_CHECKOUT", REPOSITORY)).absolute()
PYTHON = CHECKOUT / ".venv/bin/python" if "GOLDEN_CHECKOUT" in os.environ else Path(sys.executable)
UPDATE_TARGETS = os.environ.get("GOLDEN_UPDATE", "").split(",")

_PROSE_KEYS = {"description", "summary", "title", "tags"}
# The keys of these objects are names, even if they are `description` or `default`.
_NAME_MAP_KEYS = {"properties", "patternProperties", "responses"}


class Installation:
    """An installed streamdq, with the working directory and the environment variables of its processes."""

    def __init__(self, directory, python=PYTHON, **variables):
        self.directory, self.python = directory, python
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("STREAMDQ_")}
        self.environment = inherited | variables

    def run_python(self, *arguments):
        return subprocess.run(
            [self.python, *map(str, arguments)],
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def run_cli(self, *arguments):
        return self.run_python("-m", "streamdq", *arguments)

    def run_json(self, *arguments, exit_code=0):
        result = self.run_cli(*arguments, "--json")
        assert result.returncode == exit_code, result.stdout + result.stderr
        return json.loads(result.stdout)

    def run_commands(self, commands):
        """Runs independent command lines concurrently. Returns each result by its command line."""
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(lambda command: self.run_cli(*command.split()), commands)
            return dict(zip(commands, results, strict=True))

    @contextmanager
    def start_worker(self, *topologies):
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            port = probe.getsockname()[1]
        variables = {
            "STREAMDQ_HTTP": f"{HOST}:{port}",
            "STREAMDQ_VIEWER_TOKEN": VIEWER_TOKEN,
            "STREAMDQ_OPERATOR_TOKEN": OPERATOR_TOKEN,
        }
        log_path = self.directory / f"worker-{port}.log"
        command = [self.python, "-m", "streamdq", "run", *topologies]
        with (
            log_path.open("w") as log,
            subprocess.Popen(
                command, cwd=self.directory, env=self.environment | variables, stdout=log, stderr=log
            ) as process,
        ):
            try:
                worker = Worker(process, port)
                wait_until(worker.is_ready, "/readyz returns 200")
                yield worker
            finally:
                process.kill()
                print(log_path.read_text())  # pytest shows it if the test fails


class Worker:
    def __init__(self, process, port):
        self._process, self._port = process, port

    def send_request(self, path, body=None, token=VIEWER_TOKEN):
        """Returns the status code and the text. With `body`, the method is POST."""
        assert self._process.poll() is None, f"The worker exited with code {self._process.returncode}"
        with closing(HTTPConnection(HOST, self._port, timeout=TIMEOUT_SECONDS)) as connection:
            method, payload = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, payload, {"Authorization": f"Bearer {token}"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def fetch_json(self, path, body=None, token=VIEWER_TOKEN):
        status, text = self.send_request(path, body, token)
        assert status in (200, 202), f"{path} returned {status}: {text}"
        return json.loads(text)

    def is_ready(self):
        try:
            return self.send_request("/readyz")[0] == 200
        except ConnectionRefusedError:
            return False

    def fetch_metric_families(self):
        families = text_string_to_metric_families(self.send_request("/metrics")[1])
        return [family for family in families if family.name.startswith("streamdq_")]

    def get_metric(self, name, **labels):
        """Returns the sum of the samples that have `labels`, or None if there are none."""
        values = [
            sample.value
            for family in self.fetch_metric_families()
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def stop(self):
        self._process.terminate()
        assert self._process.wait(TIMEOUT_SECONDS) == 0


@contextmanager
def serve_webhook(failing_path=None):
    """Yields a base URL, and the list of accepted requests as (path, JSON body). `failing_path` returns 503."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path != failing_path:
                requests.append((self.path, json.loads(body)))
            self.send_response(503 if self.path == failing_path else 200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            """Disables the access log."""

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}", requests
        finally:
            server.shutdown()


def wait_until(predicate, description):
    """Returns the first truthy result of `predicate`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"Timed out after {TIMEOUT_SECONDS} s waiting until {description}"
        time.sleep(0.2)
    return result


def get_time_ms():
    return time.time_ns() // 1_000_000


def write_yaml(path, document):
    """Writes `document` as JSON, which is valid YAML."""
    path.write_text(json.dumps(document))


def describe_structure(value, path="$"):
    """Returns the set of key paths in `value`, and the type of each non-null leaf. Numeric keys become `*`."""
    if isinstance(value, dict):
        children = [(f"{path}.{'*' if str(key).isdigit() else key}", child) for key, child in value.items()]
    elif isinstance(value, list):
        children = [(f"{path}[]", child) for child in value]
    elif value is None:
        return {path}
    else:
        type_name = "number" if type(value) in (int, float) else type(value).__name__
        return {path, f"{path}: {type_name}"}
    return {path}.union(*(describe_structure(child, child_path) for child_path, child in children))


def compact_structure(lines):
    """Sorts the result of `describe_structure`, and drops each path that a longer line implies."""
    implied = {line[:index] for line in lines for index, character in enumerate(line) if character in ".[:"}
    return sorted(lines - implied)


def describe_result(result):
    """Returns a command's exit code, and the structure of its output if it ran with --json."""
    if "--json" not in result.args or not result.stdout:
        return {"exit_code": result.returncode}
    return {"exit_code": result.returncode, "json": compact_structure(describe_structure(json.loads(result.stdout)))}


def normalize_schema(node, root, is_name_map=False):
    """Inlines each `$ref` and removes prose, so that neither class names nor docstrings remain."""
    if isinstance(node, list):
        return [normalize_schema(child, root) for child in node]
    if not isinstance(node, dict):
        return node
    if is_name_map:
        return {name: normalize_schema(child, root) for name, child in node.items()}
    normalized = {}
    for key, child in node.items():
        if key == "$ref":
            target = root
            for segment in child.split("/")[1:]:
                target = target[segment]
            normalized = normalize_schema(target, root) | normalized
        elif key in ("default", "const"):
            normalized[key] = child
        elif key in ("required", "enum") and isinstance(child, list):
            normalized[key] = sorted(child, key=str)
        elif key not in _PROSE_KEYS and key != "$defs":
            normalized[key] = normalize_schema(child, root, key in _NAME_MAP_KEYS)
    return normalized


def format_json(value, indent=""):
    """Returns JSON with sorted keys, in which each value that fits in 160 characters takes one line."""
    text, inner = json.dumps(value, sort_keys=True), indent + " "
    if len(text) <= 160 or not isinstance(value, dict | list):
        return text
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + format_json(child, inner) for child in value) + f"\n{indent}]"
    members = (f"{inner}{json.dumps(key)}: {format_json(value[key], inner)}" for key in sorted(value))
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def assert_matches_golden(name, actual, update_target="expected"):
    path, text = GOLDEN_DIRECTORY / "expected" / f"{name}.json", format_json(actual) + "\n"
    if update_target in UPDATE_TARGETS:
        path.write_text(text)
    diff = difflib.unified_diff(path.read_text().splitlines(), text.splitlines(), path.name, "actual", lineterm="")
    diff_text = "\n".join(diff)
    assert not diff_text, f"The public interface differs from {path.name}:\n{diff_text}"
