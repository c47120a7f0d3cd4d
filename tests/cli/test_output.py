import json
from datetime import UTC, datetime

from streamdq.cli.output import print_json


def test_json_output_serializes_large_integers_surrogates_nan_and_datetimes(capsys):
    print_json({"id": 2**70, "file": "caf\udce9", "worst": float("nan"), "at": datetime(2026, 1, 1, tzinfo=UTC)})
    expected = {"id": 2**70, "file": "caf\udce9", "worst": None, "at": "2026-01-01T00:00:00Z"}
    assert json.loads(capsys.readouterr().out) == expected
