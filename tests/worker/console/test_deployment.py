"""The console and its endpoints on real Kafka, with two workers and tokens."""

import json
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import requests
from playwright.sync_api import expect

from tests.harness import Record, wait_until

TOKENS = {"STREAMDQ_VIEWER_TOKEN": "viewer", "STREAMDQ_OPERATOR_TOKEN": "operator"}
ACTION_ATTRIBUTION = {"by": "Ada", "reason": "a test"}
MARKUP, SECRET = "<img src=x><b>bold</b>", "4111-1111"
RULES = """
fields:
  shop:     {type: string}
  currency: {type: string, one_of: [USD, EUR]}
  amount:   {type: decimal, max: 12345678901234567.89}
  card:     {type: string, sensitive: true, max_length: 4}
  regoin:   {type: string}
  $key:     {pattern: '^k'}
"""
MONITORS = "monitors: {rejects: {measure: fail_rate, by: shop, window: 2s, every: 1s, max: 50%}}"


@pytest.fixture(scope="module")
def deployment(module_environment):
    """Requests go to the worker that runs `local_gate`. The other runs `remote_gate`, and both run `shared_gate`."""
    shared_gate, local_gate, remote_gate = (
        module_environment.create_gate(RULES + MONITORS, partition_count=2) for _ in range(3)
    )
    local_gate.send([Record({"shop": "first", "price": 1, "region": "north"})])  # the first batch yields suggestions
    workers = (
        module_environment.start_worker(shared_gate, local_gate, **TOKENS),
        module_environment.start_worker(shared_gate, remote_gate),
    )
    for worker in workers:
        worker.wait_until_ready()

    def send_request(path, body=None, token="operator", **query):
        url = f"{workers[0].url}/v1/{path}"
        headers = {"Authorization": f"Bearer {token}"}
        return requests.request("GET" if body is None else "POST", url, params=query, json=body, headers=headers)

    return SimpleNamespace(
        shared_gate=shared_gate,
        local_gate=local_gate,
        remote_gate=remote_gate,
        workers=workers,
        url=workers[0].url,
        send_request=send_request,
    )


def send_invalid_records(deployment, shop, *values):
    """Send `values` with the field `shop` set, and return a selection that matches that shop."""
    deployment.local_gate.process_records([Record({"shop": shop, **value}) for value in values])
    return {"where": f"shop = '{shop}'"}


def request_quarantine(deployment, path="", body=None, **query):
    return deployment.send_request(f"gates/{deployment.local_gate.name}/quarantine{path}", body, **query)


def get_gate_health(deployment, gate):
    gate_healths = deployment.send_request("status").json()["gates"]
    return next((health for health in gate_healths if health["gate"] == gate.name), {})


def sign_in_at_route(page, deployment, token, route):
    page.goto(f"{deployment.url}/#/{route}")
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def test_history_sums_the_counts_of_all_workers(deployment):
    gate = deployment.shared_gate

    def get_assigned_partition_counts():
        return [worker.get_metric("streamdq_assigned_partitions", gate) for worker in deployment.workers]

    wait_until(lambda: get_assigned_partition_counts() == [1, 1], "each worker has a partition")
    records = [Record({"currency": "usd" if index < 7 else "USD"}, partition=index % 2) for index in range(100)]
    gate.process_records(records)

    def get_complete_history():
        history = deployment.send_request(f"gates/{gate.name}/history", last="5m").json()
        return round(sum(point["clean"] for point in history["points"]) * history["step_seconds"]) == 93 and history

    history = wait_until(get_complete_history, "the history counts all 93 clean records")
    assert (history["judged"], history["failures"]) == (100, {"currency.one_of": 7})


def test_another_workers_gate_is_shown_and_can_be_paused(deployment):
    gate = deployment.remote_gate
    wait_until(lambda: get_gate_health(deployment, gate).get("state") == "running", "the gate is reported as running")
    assert deployment.send_request(f"gates/{gate.name}/actions", {"kind": "pause", **ACTION_ATTRIBUTION}).ok
    wait_until(lambda: deployment.workers[1].get_metric("streamdq_paused", gate), "the other worker has paused")
    gate.send([Record({})] * 3)

    wait_until(lambda: get_gate_health(deployment, gate)["status"]["lag"] == 3, "the reported lag is 3")
    health = get_gate_health(deployment, gate)
    assert health.items() >= {"state": "paused", "why": "Ada: a test", "runs_here": False}.items()
    assert deployment.send_request(f"gates/{gate.name}/quarantine").status_code == 404


def test_deferred_records_are_shown_only_for_a_gate_that_has_them(module_environment, deployment, page):
    gate = deployment.remote_gate
    assert get_gate_health(deployment, deployment.local_gate)["status"]["deferred_lag"] is None
    sign_in_at_route(page, deployment, "viewer", f"gates/{deployment.local_gate.name}")
    expect(page.locator(".tile")).to_have_count(4)
    assert deployment.send_request(f"gates/{gate.name}/actions", {"kind": "pause", **ACTION_ATTRIBUTION}).ok
    wait_until(lambda: deployment.workers[1].get_metric("streamdq_paused", gate), "the resolver is paused")
    module_environment.broker.create_topic(f"streamdq.deferred.{gate.name}")
    module_environment.broker.produce_records(f"streamdq.deferred.{gate.name}", [Record({})] * 3)
    page.goto(f"{deployment.url}/#/gates/{gate.name}")
    expect(page.locator(".tile", has_text="Deferred lag").locator("strong")).to_have_text("3")


def test_a_misspelled_field_and_an_unchecked_rule_are_shown(deployment, page):
    gate = deployment.local_gate

    def has_suggestion():
        unmatched_fields = get_gate_health(deployment, gate).get("status", {}).get("unmatched_fields", [])
        return any(entry["suggestion"] for entry in unmatched_fields)

    wait_until(has_suggestion, "the status has a suggestion")
    sign_in_at_route(page, deployment, "viewer", f"gates/{gate.name}")
    expect(page.locator("p", has_text="regoin has no value")).to_contain_text("Did you mean region?")
    page.goto(f"{deployment.url}/#/try/{gate.name}")
    page.get_by_role("button", name="Validate").click()
    expect(page.get_by_role("status").filter(has_text="Could not be checked:")).to_contain_text("$key.pattern")


def test_a_replay_releases_the_records_of_its_dry_run_exactly_once(deployment):
    values = [{"currency": currency} for currency in ("usd", "eur", "btc")]
    selection = send_invalid_records(deployment, "replayed", *values)
    request = {**selection, "fix": ["currency = upper(currency)"], **ACTION_ATTRIBUTION}

    runs = [
        request_quarantine(deployment, "/replay", {**request, "dry_run": dry_run}).json()
        for dry_run in (True, False, False)
    ]

    assert [(run["released"], run["still_failing"]) for run in runs] == [(2, 1), (2, 1), (0, 1)]
    assert sum(b"replayed" in record.value for record in deployment.local_gate.read_clean()) == 2


def test_a_fix_over_http_cannot_execute_a_python_file(deployment, tmp_path):
    (tmp_path / "fix.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef fix(record): pass")

    response = request_quarantine(deployment, "/replay", {"fix": [f"{tmp_path}/fix.py:fix"], **ACTION_ATTRIBUTION})

    assert response.status_code == 400 and "only SQL" in response.text
    assert not (tmp_path / "ran").exists()


def test_sensitive_values_are_masked_in_responses_and_cannot_be_filtered_on(deployment):
    selection = send_invalid_records(deployment, "masked", {"card": SECRET})
    dry_run_request = {**selection, "dry_run": True, **ACTION_ATTRIBUTION}
    responses = [
        request_quarantine(deployment, by="card", **selection),
        request_quarantine(deployment, "/records", **selection),
        request_quarantine(deployment, "/replay", dry_run_request | {"fix": ["card = NULL"]}),
    ]
    assert all("(hidden)" in response.text and SECRET not in response.text for response in responses)

    sensitive_filter = {"where": "card like '4%'"}
    error_responses = [request_quarantine(deployment, **sensitive_filter)]
    for path in ("/replay", "/discard"):
        error_responses.append(request_quarantine(deployment, path, sensitive_filter | ACTION_ATTRIBUTION))
    for fix in ("shop = card", f"card = '{SECRET}'", "currency = CASE WHEN card LIKE '4%' THEN 'USD' END"):
        error_responses.append(request_quarantine(deployment, "/replay", dry_run_request | {"fix": [fix]}))
    assert all(response.status_code == 400 and "sensitive" in response.text for response in error_responses)
    assert not any("--unmask" in response.text for response in error_responses)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("quarantine/discard", {}, "give either 'all'"),
        ("quarantine/replay", {"fix": ["currency ="]}, "fix: "),
        ("actions", {"kind": "silence"}, "needs 'for'"),
        ("actions", {"kind": "pause", "for": "1h"}, "takes neither"),
        ("actions", {"kind": "override", "subject": "currency.oneof", "for": "1h"}, "did you mean 'currency.one_of'"),
    ],
)
def test_an_invalid_request_gets_400_for_an_operator_and_403_for_a_viewer(deployment, path, body, cause):
    viewer_response, operator_response = (
        deployment.send_request(f"gates/{deployment.local_gate.name}/{path}", body | ACTION_ATTRIBUTION, token)
        for token in TOKENS.values()
    )

    assert (viewer_response.status_code, operator_response.status_code) == (403, 400)
    assert cause in operator_response.json()["error"]


def test_a_decimal_keeps_every_digit_in_the_form(deployment, page):
    gate = deployment.local_gate
    sign_in_at_route(page, deployment, "operator", f"try/{gate.name}")
    for amount, verdict in [("12345678901234567.89", "Accepted."), ("12345678901234567.891", "Rejected.")]:
        page.get_by_label("amount").fill(amount)
        page.get_by_role("button", name="Validate").click()
        expect(page.get_by_text(verdict)).to_be_visible()


def test_markup_is_escaped_and_large_ids_keep_their_precision(deployment, page):
    value = {"shop": MARKUP, "currency": MARKUP, MARKUP: 2**53 + 1, "card": SECRET}
    encoded_value = json.dumps(value).replace("{", '{"amount": 0.100000000000000005, ').encode()
    markup_record = Record(encoded_value, MARKUP.encode(), [(MARKUP, MARKUP.encode())])
    deployment.local_gate.process_records([markup_record])
    where = quote(f"shop = '{MARKUP}'")
    sign_in_at_route(page, deployment, "viewer", f"quarantine/{deployment.local_gate.name}?by=shop&where={where}")

    record = page.locator(".record")
    expect(record.locator("mark")).to_have_text([f'"currency": "{MARKUP}",', '"card": "(hidden)"'])
    expect(record.locator("dl")).to_contain_text(f"Key{MARKUP}Header {MARKUP}{MARKUP}")
    expect(record).to_contain_text(f'"{MARKUP}": 9007199254740993')
    expect(record).to_contain_text('"amount": 0.100000000000000005')
    expect(page.get_by_role("region", name="By shop")).to_contain_text(MARKUP)
    expect(page.get_by_role("button", name="Discard all")).to_be_disabled()
    assert not page.locator("main img, main b").count() and SECRET not in page.content()

    def is_incident_open():
        deployment.local_gate.process_records([markup_record])
        return MARKUP in deployment.send_request("incidents").text

    wait_until(is_incident_open, "an incident opens")
    page.goto(f"{deployment.url}/#/gates/{deployment.local_gate.name}")
    expect(page.get_by_role("region", name="Incidents")).to_contain_text(f"fail_rate for {MARKUP}")
    assert not page.locator("main img, main b").count()


def test_an_operator_pages_through_records_and_discards_only_those_that_were_counted(deployment, page):
    selection = send_invalid_records(deployment, "discarded", *[{"currency": "btc"}] * 30)
    where = quote(selection["where"])
    sign_in_at_route(page, deployment, "wrong", f"quarantine/{deployment.local_gate.name}?where={where}")
    expect(page.get_by_text("That token is wrong")).to_be_visible()
    page.get_by_label("Token").fill("operator")
    page.keyboard.press("Enter")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".record")).to_have_count(30)
    send_invalid_records(deployment, "discarded", {"currency": "later"})

    page.get_by_role("button", name="Discard all").click()
    confirm_dialog(page, "Discard")

    expect(page.get_by_role("dialog")).to_contain_text("Discarded 30 records")
    assert request_quarantine(deployment, **selection).json()["open"] == 1


def test_an_operator_starts_and_ends_an_override_in_a_mobile_viewport(deployment, page):
    page.set_viewport_size({"width": 375, "height": 700})
    sign_in_at_route(page, deployment, "operator", f"gates/{deployment.shared_gate.name}")
    page.get_by_role("button", name="Override a rule").click()
    page.get_by_role("dialog").get_by_label("Rule").select_option("currency.one_of")
    confirm_dialog(page, "Override")
    page.get_by_role("button", name="End now").click()
    confirm_dialog(page, "End override")

    log = page.get_by_role("region", name="Operator actions").get_by_role("listitem")
    expect(log).to_contain_text(["Ended the override of currency.one_of", "Overrode currency.one_of until"])
    expect(page.get_by_role("button", name="End now")).to_have_count(0)
    assert page.locator("html").evaluate("html => html.scrollWidth") == 375


def confirm_dialog(page, button_name):
    page.get_by_label("Your name").fill(ACTION_ATTRIBUTION["by"])
    page.get_by_label("Reason").fill(ACTION_ATTRIBUTION["reason"])
    page.get_by_role("dialog").get_by_role("button", name=button_name).click()
