# yaml-language-server: $schema=../schemas/sink.json
type: apprise  # Slack, PagerDuty and others differ only in the URL
url: ${ALERT_EMAIL_URL:-mailto://127.0.0.1:1025?from=streamdq@example.com&to=oncall@example.com}
