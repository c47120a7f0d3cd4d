import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.polling import TIMEOUT_SECONDS

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@pytest.fixture(scope="module")  # not session: Playwright's event loop prevents other tests from running one
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("The console's tests need chromium on PATH: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a Content-Security-Policy violation or a cross-origin request."""
    errors, requested_hosts = [], set()
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Failed to load resource" in message.text or errors.append(message.text))
        page.on("request", lambda request: requested_hosts.add(request.url.split("/")[2]))
        yield page
    assert not errors
    assert len(requested_hosts) == 1
