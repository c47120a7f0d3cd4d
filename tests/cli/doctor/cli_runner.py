"""Runs CLI commands in this process, against the Kafka and Redis servers of a test environment."""

import json

from click.testing import CliRunner

from streamdq.cli import streamdq


def invoke_cli(environment, *arguments, **variables):
    variables = {
        "STREAMDQ_KAFKA": environment.broker.address,
        "STREAMDQ_REDIS": environment.redis_server.url,
        **variables,
    }
    return CliRunner().invoke(streamdq, list(map(str, arguments)), env=variables, standalone_mode=False)


def get_findings(environment, *gates, **variables):
    result = invoke_cli(environment, "doctor", "--json", *(gate.topology_path for gate in gates), **variables)
    assert result.stdout, result.exception
    report = json.loads(result.stdout)
    assert bool(result.exception) == bool(report["problems"])
    return report["findings"]


def get_warnings_and_problems(environment, *gates, **variables):
    findings = get_findings(environment, *gates, **variables)
    return [finding for finding in findings if finding["level"] in ("warning", "problem")]
