"""Each sink distinguishes the rejection of one alert from an outage or a wrong setting."""

from contextlib import closing

import pytest
from apprise.plugins import pagerduty
from apprise.plugins.slack import NotifySlack
from msgspec.structs import replace

from streamdq import AlertRejected, Connections, Unavailable
from tests.harness.broker import Broker
from tests.services.webhook import run_webhook
from tests.sinks.alerts import EMPTY_CONNECTIONS, FIRING_ALERT, RESOLVED_ALERT, TRAFFIC_ALERT


def is_rejected(sink, alert=FIRING_ALERT, connections=EMPTY_CONNECTIONS):
    with pytest.raises(Unavailable) as raised:
        sink.send(alert, connections)
    return isinstance(raised.value, AlertRejected)


@pytest.mark.parametrize("service", ["webhook", "alertmanager", "opsgenie", "pagerduty", "slack"])
def test_only_an_http_status_about_the_body_is_a_rejection(sink_factory, webhook, monkeypatch, service):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, pagerduty.PagerDutyRegion.US, webhook.url)
    monkeypatch.setattr(NotifySlack, "webhook_url", webhook.url)
    sink_type, settings = {
        "webhook": ("webhook", {"url": webhook.url}),
        "alertmanager": ("alertmanager", {"urls": [webhook.url]}),
        "opsgenie": ("opsgenie", {"url": webhook.url, "api_key": "key"}),
        "pagerduty": ("apprise", {"url": "pagerduty://integration@key"}),
        "slack": ("apprise", {"url": "slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ"}),
    }[service]
    rejection_statuses = []
    for webhook.status in (400, 401, 403, 404, 408, 413, 422, 429, 500, 503):
        if is_rejected(sink_factory(sink_type, **settings)):
            rejection_statuses.append(webhook.status)
    assert rejection_statuses == [400, 413, 422]


def test_an_alert_that_exceeds_the_topics_size_limit_is_a_rejection(sink_factory, kafka):
    with closing(Broker(kafka)) as broker:
        broker.create_topic(topic := broker.generate_unique_name(), settings={"max.message.bytes": 1000})
        large_alert = replace(FIRING_ALERT, summary=" ".join(map(str, range(2000))))
        assert is_rejected(sink_factory("kafka", topic=topic), large_alert, Connections(kafka))


def test_an_alert_is_retried_while_any_alertmanager_replica_is_down(sink_factory, webhook):
    with run_webhook() as unavailable_replica:
        webhook.status, unavailable_replica.status = 400, 503
        assert not is_rejected(sink_factory("alertmanager", urls=[webhook.url, unavailable_replica.url]))


def test_a_rejected_resolution_is_not_posted_with_later_alerts(sink_factory, webhook):
    sink, webhook.status = sink_factory("alertmanager", urls=[webhook.url]), 400
    assert is_rejected(sink, RESOLVED_ALERT)
    webhook.status = 200
    sink.send(TRAFFIC_ALERT, EMPTY_CONNECTIONS)
    assert [alert["labels"]["monitor"] for alert in webhook.accepted_payloads[0]] == ["traffic"]
