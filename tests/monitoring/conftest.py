import pytest

from tests.monitoring.helpers import AlertFixture
from tests.services.webhook import run_webhook


@pytest.fixture(scope="module")
def alerting(module_environment):
    with run_webhook() as webhook:
        yield AlertFixture(module_environment, webhook)
