from datetime import UTC, datetime

from msgspec.structs import replace

from streamdq.core.monitors.incident import Alert
from streamdq.infra.connections import Connections

EMPTY_CONNECTIONS = Connections()
SECRET = "s3cr3tT0ken"
FIRING_ALERT = Alert(
    id="ads/rejects/1",
    status="firing",
    gate="ads",
    monitor="rejects",
    summary="fail_rate for news.example over 1m was 12%, above the maximum of 5%",
    started_at=datetime(2024, 1, 1, tzinfo=UTC),
    broken_groups=1,
    total_groups=3,
    incidents=[],
    owner="ads-team",
    runbook="https://wiki.example/rejects",
)
RESOLVED_ALERT = replace(
    FIRING_ALERT,
    status="resolved",
    summary=f"Recovered: {FIRING_ALERT.summary}",
    ended_at=datetime(2024, 1, 2, tzinfo=UTC),
)
TRAFFIC_ALERT = replace(FIRING_ALERT, id="ads/traffic/1", monitor="traffic")
ALERT_WITH_MARKUP = replace(
    FIRING_ALERT, summary="count for é\r\nBcc: x@example.com <b>b</b> <!channel> @everyone [a](b) was 0"
)
