"""`profile` and `suggest` quote nothing that looks like a secret or a personal identifier, unless asked."""

import json
import random
import uuid
from pathlib import Path as FilePath

import pytest

from streamdq import profile_of
from streamdq.analysis.profile.identifiers import find_identifiers
from streamdq.analysis.profile.name_heuristics import is_secret_name
from streamdq.core.paths import Path
from tests.analysis.profile.support import run_cli, run_cli_json, write_input_file

# Tokens are assembled here, so that secret scanners do not report this file.
IDENTIFIERS = [
    "ada@example.com",
    "write to ada@example.com today",
    "https://example.com/?to=ada%40example.com",
    "postgres://app:hunter2@db/orders",
    "https://example.com/a?access_token=abc",
    '{"password": "hunter2"}',
    "eyJ" + "hbGciOiJIUzI1NiJ9.e30.c2ln",
    "-----BEGIN RSA " + "PRIVATE KEY-----",
    "Bearer " + "abcdef0123456789",
    "sk_" + "live_abcdefghijklmnop",
    "AKIA" + "ABCDEFGHIJKLMNOP",
    "q7Zx2LmN9pRt4VbK8sWd1YhG5cJf3AeU6oQi0",
    "4111 1111 1111 1111",
    "378282246310005",
    4111111111111111,
    "DE89 3704 0044 0532 0130 00",
    "078-05-1120",
    "123.456.789-09",
    "QQ 12 34 56 C",
    "+44 20 7946 0958",
    "(415) 555-0132",
    "203.0.113.7",
    "203.0.113.7:443",
    "2001:db8::1",
    "00:1a:2b:3c:4d:5e",
]
ORDINARY_VALUES = [
    "USD",
    "req-000000001234",
    "6f1c2b1e-8a52-4c0e-9d35-411111111111",
    "d41d8cd98f00b204e9800998ecf8427e",
    "2026-01-01T10:30:00+01:00",
    "10:30:15",
    "1.2.3",
    "Mozilla/5.0 (X11; Linux x86_64) Chrome/120.0.0.0 Safari/537.36",
    "https://example.com/images/logo@2x.png?width=300",
    "com/example/Checkout2ServiceImplementationFactory",
    "std::vector",
    "Mozilla/5.0 (Macintosh; rv:1.8.1.16) Gecko/20080702",
    "Basic plan",
    1767225600000000,
    1234567890123456789,
]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_identifiers_are_found_by_their_form():
    assert find_identifiers(IDENTIFIERS + ORDINARY_VALUES, Path(("value",))) == set(IDENTIFIERS)


def test_ids_and_versions_are_not_identifiers():
    rng = random.Random(1)
    assert not find_identifiers([rng.randrange(4 * 10**15, 5 * 10**15) for _ in range(1000)], Path(("order",)))
    assert not find_identifiers([str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(1000)], Path(("order",)))
    assert not find_identifiers(["q7Zx2LmN9pRt4VbK8sWd1YhG5cJf3AeU6oQi0"], Path(("order_id",)))
    assert not find_identifiers(["1.2.3.4"], Path(("app_version",)))


def test_secret_names():
    secret_names = "password userEmail emails[] phone_2 card.number X-Api-Key ip_address date_of_birth credentials.user"
    ordinary_names = "email_type total_tokens user_id name key phone.type card.brand credit_card_type zip tip number"
    names = f"{secret_names} {ordinary_names}".split()
    assert [name for name in names if is_secret_name(Path.from_text(name))] == secret_names.split()


def test_profile_and_suggest_quote_identifiers_only_with_unmask():
    record = {f"field_{index}": value for index, value in enumerate(IDENTIFIERS)}
    record |= {"logins": {"grace@example.com": 1}, "alan@example.com": 1}
    records = [record | {"has_email": index % 2, "contact": "none"} for index in range(200)]
    for index, record in enumerate(records):
        record.update(password=f"hunter{3 + index % 2}", currency=["USD", "EUR"][index % 2])
    records[0]["contact"] = records[1]["contact"] = "edsger@example.com"
    write_input_file("a.jsonl", records)
    secrets = [json.dumps(value).strip('"') for value in IDENTIFIERS] + ["hunter3", "grace@", "alan@", "edsger@"]

    def render_outputs(*options):
        outputs = [run_cli("profile", "a.jsonl", *view, *options).output for view in ([], ["--json", "--html", "p"])]
        return "".join([*outputs, FilePath("p").read_text()]), run_cli("suggest", "a.jsonl", *options).output

    profile, draft = render_outputs()
    assert [secret for secret in secrets if secret in profile + draft] == []
    assert '"none" 99%' in profile and "one_of: [EUR, USD]" in draft and "one_of: [0, 1]" in draft
    profile, unmasked_draft = render_outputs("--unmask")
    assert [secret for secret in secrets if secret not in profile] == []
    assert "hunter3" in unmasked_draft
    assert unmasked_draft.count("sensitive: true") >= draft.count("sensitive: true") == len(IDENTIFIERS) + 1


def test_csv_cells_are_not_quoted_as_numbers():
    rows = "".join(f"+1415555{index:04},4111111111111111,+5\n" for index in range(40))
    fields = run_cli_json("profile", write_input_file("a.csv", f"contact,payment,change\n{rows}"))["fields"]
    assert [field["sensitive"] for field in fields.values()] == [True, True, False]


def test_profile_of_hides_identifiers_unless_unmask():
    records = [{"contact": "ada@example.com"}]
    assert profile_of(records).fields["contact"].sample == []
    assert profile_of(records, unmask=True).fields["contact"].sample == ["ada@example.com"]
