# yaml-language-server: $schema=../schemas/sink.json
type: webhook
url: ${ALERT_WEBHOOK_URL:-http://127.0.0.1:8080/alerts}
# headers: {Authorization: "Bearer ${ALERT_WEBHOOK_TOKEN}"}
