from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from streamdq.core.errors import Unavailable
from tests.conftest import skip_if_unavailable
from tests.harness.polling import wait_until
from tests.services.alertmanager import run_alertmanager
from tests.sinks.alerts import EMPTY_CONNECTIONS, FIRING_ALERT, RESOLVED_ALERT


@pytest.fixture
def alertmanager(webhook):
    with skip_if_unavailable(run_alertmanager(webhook.url)) as server:
        yield server


def test_alertmanager_notifies_once_and_resolves_once(sink_factory, alertmanager, webhook):
    alert_sink = sink_factory("alertmanager", urls=[alertmanager.url], labels={"severity": "page"})
    alert_sink.send(FIRING_ALERT, EMPTY_CONNECTIONS)
    wait_until(lambda: webhook.accepted_payloads, "Alertmanager notifies")
    alert_sink.refresh_alerts([FIRING_ALERT], EMPTY_CONNECTIONS)
    [active_alert] = alertmanager.get_firing_alerts()
    assert active_alert["labels"] == {
        "alertname": "ads/rejects",
        "gate": "ads",
        "monitor": "rejects",
        "severity": "page",
    }
    assert active_alert["annotations"] == {
        "summary": FIRING_ALERT.summary,
        "owner": FIRING_ALERT.owner,
        "runbook_url": FIRING_ALERT.runbook,
    }
    assert datetime.fromisoformat(active_alert["endsAt"]) > datetime.now(UTC) + timedelta(hours=23)
    alert_sink.send(RESOLVED_ALERT, EMPTY_CONNECTIONS)
    wait_until(lambda: len(webhook.accepted_payloads) > 1, "Alertmanager resolves")
    assert [notification["status"] for notification in webhook.accepted_payloads] == ["firing", "resolved"]


def test_a_refresh_restores_the_alert_after_a_restart(sink_factory, alertmanager):
    alert_sink = sink_factory("alertmanager", urls=[alertmanager.url])
    alert_sink.send(FIRING_ALERT, EMPTY_CONNECTIONS)
    alertmanager.stop()
    with pytest.raises(Unavailable, match="refused"):
        alert_sink.send(FIRING_ALERT, EMPTY_CONNECTIONS)
    alertmanager.start()
    assert not alertmanager.get_firing_alerts()
    alert_sink.refresh_alerts([FIRING_ALERT], EMPTY_CONNECTIONS)
    assert len(alertmanager.get_firing_alerts()) == 1


def test_future_event_times_still_fire_and_resolve(sink_factory, alertmanager):
    alert_sink = sink_factory("alertmanager", urls=[alertmanager.url])
    future_time = datetime.now(UTC) + timedelta(days=2)
    alert_sink.send(replace(FIRING_ALERT, started_at=future_time), EMPTY_CONNECTIONS)
    assert alertmanager.get_firing_alerts()
    alert_sink.send(replace(RESOLVED_ALERT, started_at=future_time, ended_at=future_time), EMPTY_CONNECTIONS)
    assert not alertmanager.get_firing_alerts()


def test_a_failing_replica_blocks_nothing_and_later_receives_the_resolution(sink_factory, alertmanager, webhook):
    replica_url = f"{webhook.url}/replica"
    alert_sink = sink_factory("alertmanager", urls=[replica_url, alertmanager.url])
    webhook.status = 503
    alert_sink.send(FIRING_ALERT, EMPTY_CONNECTIONS)
    assert alertmanager.get_firing_alerts()
    alert_sink.send(RESOLVED_ALERT, EMPTY_CONNECTIONS)
    with pytest.raises(Unavailable, match="1 of 2: HTTP status 503"):
        alert_sink.refresh_alerts([], EMPTY_CONNECTIONS)
    webhook.status = 200
    alert_sink.refresh_alerts([], EMPTY_CONNECTIONS)
    alert_sink.refresh_alerts([], EMPTY_CONNECTIONS)
    replica_requests = [request for request in webhook.requests if request.path.startswith("/replica")]
    [[posted_alert]] = [request.json for request in replica_requests if request.status == 200]
    assert datetime.fromisoformat(posted_alert["endsAt"]) == RESOLVED_ALERT.ended_at
