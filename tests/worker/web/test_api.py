"""The HTTP API of a real worker."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from streamdq.worker.web.admission import MAX_BODY_BYTES
from tests.gate.validation.client import (
    create_validation_topics,
    get_failed_rules,
    get_verdict,
    post_to_gate,
    send_http_request,
)
from tests.harness import Record, wait_until

VIEWER_HEADERS, OPERATOR_HEADERS = ({"Authorization": f"Bearer {token}"} for token in ("view", "operate"))
RULES = """
fields: {id: {unique_within: 1h}, price: {type: number, min: 0}, card: {type: string, sensitive: true}}
monitors: {high_price: {measure: max, field: price, window: 1s, max: 100}}
"""


@pytest.fixture(scope="module")
def deployment(module_environment):
    environment = module_environment
    (environment.directory / "sales.jsonl").write_text('{"price": 1}\n{"price": -1}\n')
    (environment.directory / "sales.yaml").write_text("fields: {price: {min: 0}}")
    export = {"source": "sales.jsonl", "rules": "sales.yaml"}
    gate = environment.create_gate(
        RULES, validation=create_validation_topics(environment), scheduled={"export": export}
    )
    tokens = {"STREAMDQ_VIEWER_TOKEN": "view", "STREAMDQ_OPERATOR_TOKEN": "operate"}
    worker = environment.start_worker(gate, **tokens).wait_until_ready()
    gate.process_records(map(Record, [{"id": 1, "price": 500}, {"id": 1}, {"price": -1, "card": "4111"}, b"<b>"]))
    wait_until(
        lambda: send_http_request(worker, "GET", f"/v1/gates/{gate.name}/runs", headers=VIEWER_HEADERS).ok,
        "the gate has published its status",
    )
    yield SimpleNamespace(gate=gate, worker=worker)
    assert worker.stop() == 0


def test_requests_get_their_responses_and_errors(deployment):
    worker, gate = deployment.worker, deployment.gate
    verdict = get_verdict(worker, gate, {"id": 1}, headers=VIEWER_HEADERS)
    assert get_failed_rules(verdict) == ["id.unique_within"]
    assert post_to_gate(worker, gate, {}).status_code == 401
    assert post_to_gate(worker, gate, bytes(MAX_BODY_BYTES + 1), headers=VIEWER_HEADERS).status_code == 413
    assert get_verdict(worker, gate, {}, headers=VIEWER_HEADERS)["valid"]


def test_an_operator_triggers_a_scheduled_check_and_a_viewer_reads_its_result(deployment):
    worker, gate = deployment.worker, deployment.gate

    def trigger_check(name):
        return post_to_gate(worker, gate, {"by": "ana"}, f"checks/{name}/runs", headers=OPERATOR_HEADERS)

    def get_json(path):
        return send_http_request(worker, "GET", f"/v1/gates/{gate.name}/{path}", headers=VIEWER_HEADERS).json()

    assert trigger_check("unknown").status_code == 404
    response = trigger_check("export")
    assert response.status_code == 202
    run = get_json(f"runs/{response.json()['id']}?wait=50")
    assert (run["by"], run["records"], run["quarantined"]) == ("ana", 2, 1)
    assert get_json("runs?check=export") == {"runs": [run]}


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_or_openapi_violation(deployment, tmp_path):
    """STREAMDQ_TEST_EXAMPLES sets the number of examples, and adds the coverage phase, which tests boundary values."""
    max_examples = os.environ.get("STREAMDQ_TEST_EXAMPLES")
    fixed_parameters = {"path.gate": deployment.gate.name, "path.check": "export", "query.wait": 0}
    settings = "".join(f'"{name}" = {json.dumps(value)}\n' for name, value in fixed_parameters.items())
    (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{settings}")
    options = {
        "--header": "Authorization: Bearer operate",
        "--checks": "not_a_server_error,response_schema_conformance,content_type_conformance",
        "--phases": "coverage,fuzzing" if max_examples else "fuzzing",
        "--max-examples": max_examples or "8",
        "--seed": "8",
        "--request-timeout": "60",
        "--suppress-health-check": "all",
    }
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{deployment.worker.url}/openapi.json"]
    command += [argument for option in options.items() for argument in option]
    result = subprocess.run(command, cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}, capture_output=True, text=True)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
