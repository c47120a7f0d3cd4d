import json

import pytest
from apprise.plugins import pagerduty
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack

from streamdq.core.errors import Unavailable
from tests.sinks.alerts import ALERT_WITH_MARKUP, EMPTY_CONNECTIONS, FIRING_ALERT, RESOLVED_ALERT, TRAFFIC_ALERT


def test_an_alert_and_its_recovery_each_send_one_email(sink_factory, mailbox):
    for alert in (FIRING_ALERT, RESOLVED_ALERT):
        sink_factory("apprise", url=mailbox.url).send(alert, EMPTY_CONNECTIONS)
    assert [message["Subject"] for message in mailbox.messages] == ["Firing: ads rejects", "Recovered: ads rejects"]
    text = mailbox.messages[0].get_body(["plain"]).get_content()
    assert FIRING_ALERT.summary in " ".join(text.split())
    assert FIRING_ALERT.runbook in text


def test_rejected_mail_raises_unavailable(sink_factory, mailbox):
    mailbox.is_rejecting = True
    with pytest.raises(Unavailable, match="did not accept"):
        sink_factory("apprise", url=mailbox.url).send(FIRING_ALERT, EMPTY_CONNECTIONS)


def test_a_group_name_is_escaped_in_html_email(sink_factory, mailbox):
    sink_factory("apprise", url=f"{mailbox.url}&format=html").send(ALERT_WITH_MARKUP, EMPTY_CONNECTIONS)
    [message] = mailbox.messages
    assert "x@example.com" not in str(message.items())
    html = message.get_body(["html"]).get_content()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


@pytest.mark.parametrize("message_format", ["text", "markdown"])
@pytest.mark.parametrize(
    "url", ["slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", f"discord://{'1' * 24}/{'t' * 64}"]
)
def test_mentions_and_links_in_a_group_name_are_escaped_in_chat(
    sink_factory, webhook, monkeypatch, url, message_format
):
    monkeypatch.setattr(NotifySlack, "webhook_url", webhook.url)
    monkeypatch.setattr(NotifyDiscord, "notify_url", webhook.url)
    sink_factory("apprise", url=f"{url}?format={message_format}").send(ALERT_WITH_MARKUP, EMPTY_CONNECTIONS)
    posted_json = json.dumps(webhook.accepted_payloads)
    assert "everyone" in posted_json
    assert [markup for markup in ("<!channel", "@everyone", "[a]", "<b>") if markup in posted_json] == []


def test_pagerduty_resolves_the_incident_that_it_triggered_before_a_restart(sink_factory, webhook, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, pagerduty.PagerDutyRegion.US, webhook.url)
    for alert in (FIRING_ALERT, FIRING_ALERT, TRAFFIC_ALERT, RESOLVED_ALERT):
        sink_factory("apprise", url="pagerduty://integration@key").send(alert, EMPTY_CONNECTIONS)
    event_actions = [event["event_action"] for event in webhook.accepted_payloads]
    assert event_actions == ["trigger", "trigger", "trigger", "resolve"]
    first_key, repeated_key, other_key, resolved_key = (event["dedup_key"] for event in webhook.accepted_payloads)
    assert first_key == repeated_key == resolved_key != other_key
