import logging
import traceback

import msgspec
import pytest

from streamdq.core.errors import Unavailable
from streamdq.core.monitors.incident import Alert
from tests.services.server import HOST, find_free_ports
from tests.services.webhook import run_webhook
from tests.sinks.alerts import EMPTY_CONNECTIONS, FIRING_ALERT, RESOLVED_ALERT, SECRET, TRAFFIC_ALERT


def test_a_webhook_gets_the_alert_with_its_headers(sink_factory, webhook):
    alert_sink = sink_factory("webhook", url=f"{webhook.url}/in?a=1", headers={"Authorization": "Bearer x\n"})
    alert_sink.send(FIRING_ALERT, EMPTY_CONNECTIONS)
    [request] = webhook.requests
    assert (request.path, request.headers["Authorization"]) == ("/in?a=1", "Bearer x")
    assert msgspec.convert(request.json, Alert) == FIRING_ALERT


def test_a_password_in_the_url_is_basic_authentication(sink_factory, webhook):
    sink_factory("webhook", url=webhook.url.replace("//", "//a:b%40@")).send(FIRING_ALERT, EMPTY_CONNECTIONS)
    assert webhook.requests[0].headers["Authorization"] == "Basic YTpiQA=="


def test_only_a_repeated_delivery_shares_an_idempotency_key(sink_factory, webhook):
    for alert in (FIRING_ALERT, FIRING_ALERT, RESOLVED_ALERT, TRAFFIC_ALERT):
        sink_factory("webhook", url=webhook.url).send(alert, EMPTY_CONNECTIONS)
    first_key, repeated_key, *other_keys = (request.headers["Idempotency-Key"] for request in webhook.requests)
    assert first_key == repeated_key
    assert len({first_key, *other_keys}) == 3


def test_a_redirect_is_a_failure_and_is_not_followed(sink_factory, webhook):
    with run_webhook() as redirect_target:
        webhook.status, webhook.response_headers = 307, {"Location": redirect_target.url}
        with pytest.raises(Unavailable, match="307; redirects are not followed"):
            sink_factory("webhook", url=webhook.url).send(FIRING_ALERT, EMPTY_CONNECTIONS)
        assert not redirect_target.requests


def test_an_unresponsive_server_times_out(sink_factory, webhook):
    webhook.responses_enabled.clear()
    with pytest.raises(Unavailable, match="timed out"):
        sink_factory("webhook", url=webhook.url, timeout="100ms").send(FIRING_ALERT, EMPTY_CONNECTIONS)


@pytest.mark.parametrize("is_listening", [True, False])
@pytest.mark.parametrize("sink_type", ["webhook", "alertmanager", "opsgenie", "apprise"])
def test_a_failure_shows_no_secret(sink_factory, webhook, caplog, sink_type, is_listening):
    caplog.set_level(1)
    webhook.status = 500
    address = f"user:{SECRET}@{HOST}:{webhook.server_port if is_listening else find_free_ports(1)[0]}/{SECRET}"
    settings = {
        "webhook": {"url": f"http://{address}", "headers": {"X-Key": SECRET}},
        "alertmanager": {"urls": [f"http://{address}"]},
        "opsgenie": {"url": f"http://{address}", "api_key": SECRET},
        "apprise": {"url": f"json://{address}"},
    }
    failing_sink = sink_factory(sink_type, **settings[sink_type])
    with pytest.raises(Unavailable, match="did not accept" if sink_type == "apprise" else r"500|refused") as exc_info:
        failing_sink.send(FIRING_ALERT, EMPTY_CONNECTIONS)
    assert len(webhook.requests) == is_listening
    assert SECRET not in f"{failing_sink!r} {caplog.text} {traceback.format_exception(exc_info.value)}"
    logging.getLogger("urllib3.connectionpool").debug("the host application's request")
    assert "the host application's request" in caplog.text


def test_opsgenie_closes_the_alert_that_it_opened_before_a_restart(sink_factory, webhook):
    for alert in (FIRING_ALERT, TRAFFIC_ALERT, RESOLVED_ALERT):
        sink_factory("opsgenie", url=webhook.url, api_key="k").send(alert, EMPTY_CONNECTIONS)
    open_request, other_request, close_request = webhook.requests
    assert (open_request.path, open_request.headers["Authorization"]) == ("/v2/alerts", "GenieKey k")
    assert open_request.json["alias"] != other_request.json["alias"]
    assert close_request.path == f"/v2/alerts/{open_request.json['alias']}/close?identifierType=alias"
