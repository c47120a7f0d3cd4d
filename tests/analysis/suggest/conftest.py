import json
import sys
from pathlib import Path

import pytest

from streamdq.cli import main
from streamdq.config.yaml_file import load_raw_yaml


class SuggestFixture:
    """Runs commands in this process, in an empty working directory."""

    def __init__(self, monkeypatch, capsys):
        self._monkeypatch, self._capsys = monkeypatch, capsys

    def run(self, *arguments):
        self._monkeypatch.setattr(sys, "argv", ["streamdq", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *self._capsys.readouterr()

    def write(self, name, content):
        """Write the file `name`: a string unchanged, records as JSON Lines for `.jsonl`, and anything else as JSON."""
        if name.endswith(".jsonl") and not isinstance(content, str):
            content = "".join(json.dumps(record) + "\n" for record in content)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
        return name

    def suggest_rules(self, *arguments):
        """Run `suggest`, assert that the draft passes `lint`, and return it parsed. Sets `draft_text`."""
        exit_status, self.draft_text, stderr = self.run("suggest", *arguments)
        assert exit_status == 0, stderr
        Path("draft.yaml").write_text(self.draft_text)
        assert self.run("lint", "draft.yaml")[0] == 0, self.draft_text
        return load_raw_yaml(Path("draft.yaml"))

    @property
    def draft_comments(self):
        """The draft's comment lines, joined by single spaces."""
        return " ".join(" ".join(line[1:] for line in self.draft_text.splitlines() if line.startswith("#")).split())

    def check_source(self, source):
        exit_status, stdout, stderr = self.run("check", "draft.yaml", source, "--json")
        assert exit_status < 2, stderr
        return json.loads(stdout)

    def get_failed_rules(self, *records):
        """Return the names of the draft's rules that any of `records` fails."""
        report = self.check_source(self.write("records.jsonl", records))
        return {name for name, rule in report["rules"].items() if rule["failed"]}

    def get_suggest_error(self, *arguments):
        exit_status, stdout, stderr = self.run("suggest", *arguments)
        assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
        return stderr


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return SuggestFixture(monkeypatch, capsys)
