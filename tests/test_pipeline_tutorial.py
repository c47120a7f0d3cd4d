"""Follows docs/tutorial-pipeline.md: saves its files, runs its commands and compares their output."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from streamdq.cli import streamdq
from tests.harness import wait_until

ROOT = Path(__file__).parents[1]
TUTORIAL = (ROOT / "docs/tutorial-pipeline.md").read_text()
OFFLINE_PART = TUTORIAL[: TUTORIAL.index("## 7. Start the gates")]


@pytest.fixture(autouse=True)
def shell_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("STREAMDQ_MASK_KEY", raising=False)


def iter_commands(text):
    """Yield each command with its documented output, after saving the files that precede it."""
    for language, content in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
        if language == "console":
            yield from re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", content)
        elif language == "sh":
            yield content, ""
        else:
            comment, _, file_text = content.partition("\n")
            Path(comment.removeprefix("# ")).write_text(file_text)


def run_command(command, monkeypatch):
    """Return the output. `streamdq` runs in this process, which saves its start-up time."""
    if command.startswith("streamdq "):
        arguments = shlex.split(command)[1:]
        return CliRunner().invoke(streamdq, arguments, catch_exceptions=False, standalone_mode=False).output
    if export := re.fullmatch(r"export (\w+)=(.*)", command):
        monkeypatch.setenv(export[1], run_command(f"printf %s {export[2]}", monkeypatch))
        return ""
    return subprocess.run(["bash", "-ec", command], stdout=subprocess.PIPE, text=True, check=True).stdout


def matches_documented_output(output, documented_output):
    """`...` stands for any number of lines or, inside a line, for any text."""
    line_patterns = (
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r" *\n"
        for line in documented_output.splitlines()
    )
    return re.fullmatch("".join(line_patterns), output) is not None


def read_shipped_file(path):
    return re.sub(r"\A# yaml-language-server.*\n", "", path.read_text())


def test_the_offline_steps_print_the_documented_output_and_build_the_shipped_rules(monkeypatch):
    commands = []
    for command, documented_output in iter_commands(OFFLINE_PART):
        output = run_command(command, monkeypatch)
        assert matches_documented_output(output, documented_output), f"$ {command}\n{output}"
        commands.append(command)

    assert sum(command.startswith("streamdq") for command in commands) == OFFLINE_PART.count("$ streamdq") > 0
    shipped_files = {path.name: read_shipped_file(path) for path in (ROOT / "rules/pipeline").iterdir()}
    del shipped_files["impressions.examples.yaml"], shipped_files["clicks.examples.yaml"]
    assert {path.name: path.read_text() for path in Path("rules").iterdir()} == shipped_files


def test_the_tutorial_builds_the_shipped_topologies(monkeypatch):
    Path("topologies").mkdir()
    run_command(re.search(r"(?ms)^for name in .*?^done$", TUTORIAL)[0], monkeypatch)

    assert {path.name: path.read_text() for path in Path("topologies").iterdir()} == {
        path.name: read_shipped_file(path).replace("../rules/pipeline/", "rules/")
        for path in (ROOT / "topologies/pipeline").iterdir()
    }


@pytest.mark.slow
def test_the_gates_pass_an_early_click_quarantine_an_orphan_and_cap_a_bot(environment, monkeypatch):
    monkeypatch.setenv("STREAMDQ_KAFKA", environment.broker.address)
    monkeypatch.setenv("STREAMDQ_REDIS", environment.redis_server.url)
    text = re.sub(r"pipeline(?=[.-])", environment.broker.generate_unique_name(), TUTORIAL)

    def wait_for_output(command, documented_output):
        def has_documented_output():
            output = run_command(command, monkeypatch)
            print(f"$ {command}\n{output}")  # pytest shows this when the test fails
            return matches_documented_output(output, documented_output)

        wait_until(has_documented_output, f"'{command}' prints:\n{documented_output}")

    for command, documented_output in iter_commands(text):
        if command == "streamdq run topologies/*.yaml &":
            gates = [SimpleNamespace(topology_path=path) for path in Path.cwd().glob("topologies/*.yaml")]
            worker = environment.start_worker(*gates, STREAMDQ_MASK_KEY=os.environ["STREAMDQ_MASK_KEY"])
            worker.wait_until_ready()
        elif command == "kill $!":
            assert worker.stop() == 0
        elif command.startswith("streamdq"):
            wait_for_output(command, documented_output)
        else:
            run_command(command, monkeypatch)
    assert not worker.is_running()
