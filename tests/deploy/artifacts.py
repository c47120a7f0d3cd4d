"""The deployment files, and the programs that read them."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]
CHART_DIRECTORY = ROOT / "helm/streamdq"
ALERT_RULES_PATH = CHART_DIRECTORY / "files/alerts.yaml"
DASHBOARD_PATHS = sorted(CHART_DIRECTORY.glob("files/dashboards/*.json"))

_PACKAGE_BY_PROGRAM = {"helm": "kubernetes-helm", "promtool": "prometheus"}


def read_yaml(path):
    return YAML(typ="safe").load(path)


def run_tool(program, *arguments, stdin=None, expected_status=0):
    """Runs `program`, and returns its stdout, or its stderr if `expected_status` is nonzero."""
    if not shutil.which(program):
        pytest.skip(f"{program} is missing: install {_PACKAGE_BY_PROGRAM.get(program, program)}, as .ci/run does")
    result = subprocess.run([program, *arguments], input=stdin, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == expected_status, result.stdout + result.stderr
    return result.stderr if expected_status else result.stdout


def render_chart(values, *flags):
    """Returns the chart's manifests, keyed by (kind, name)."""
    text = run_tool("helm", "template", "ads", CHART_DIRECTORY, "--values", "-", *flags, stdin=json.dumps(values))
    manifests = filter(None, YAML(typ="safe").load_all(text))
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}
