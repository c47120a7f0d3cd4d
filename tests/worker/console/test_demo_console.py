"""A new user's workflows in the console that `make demo` serves."""

import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def console_url(pytestconfig):
    command = [sys.executable, "-m", "streamdq", "demo", "--rules", "rules/assets.yaml"]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True) as demo:
        try:
            yield next(line for line in demo.stdout if line.startswith("The console is at")).split()[-1]
        finally:
            demo.terminate()
            demo.communicate()


def test_a_user_navigates_from_an_incident_to_its_records_and_replays_them(page, console_url):
    page.goto(console_url)
    expect(page.locator(".graph a", has_text="Upstream cause")).to_contain_text("ad-impressions")
    incident = page.get_by_role("listitem").filter(has_text="ad-impressions / rejects").first
    incident.get_by_role("link", name="Quarantined records").click()
    page.get_by_role("region", name="By rule").get_by_role("link", name="currency.one_of").click()
    page.get_by_role("link", name="Show all").wait_for()

    record = page.locator(".record").first
    expect(record.locator("mark")).to_contain_text('"currency"')
    expect(record).to_contain_text('"ip": "(hidden)"')
    page.get_by_role("button", name="Fix and replay all").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="currency = upper(currency)").click()
    expect(dialog).to_contain_text("would be released")
    expect(dialog.locator("ins").first).to_have_text(re.compile('"(USD|EUR|GBP)"'))
    dialog.get_by_label("Your name").fill("Ada")
    dialog.get_by_label("Reason").fill("lower-case currencies")
    dialog.get_by_role("button", name="Replay").click()
    # The count may be lower than the preview's, because the demo traffic keeps sending duplicate ids.
    released_count = dialog.get_by_text("records released").inner_text().split()[0]
    dialog.get_by_role("button", name="Done").click()

    page.get_by_role("navigation").get_by_role("link", name="ad-impressions").click()
    assert int(released_count.replace(",", "")) > 100
    expect(page.get_by_role("region", name="Operator actions")).to_contain_text(f"Released {released_count} records")
    expect(page.get_by_role("img", name="rejects").locator(".marker").first).to_be_visible()


def test_an_onshore_asset_in_the_southern_ocean_is_rejected_with_a_reason(page, console_url):
    page.goto(console_url)
    page.get_by_role("link", name="Try a record").click()
    for name, value in {"asset_id": "w-2", "latitude": "-60", "longitude": "-30", "location": "onshore"}.items():
        page.get_by_label(re.compile(f"^{name}")).fill(value)
    page.get_by_role("button", name="Validate").click()

    verdict = page.get_by_role("region", name="Verdict")
    expect(verdict).to_contain_text("Rejected")
    expect(verdict).to_contain_text("location is onshore, but latitude -60, longitude -30 is in open water")
    page.get_by_role("button", name="a well in Texas").click()
    expect(verdict).to_contain_text("Accepted")
