# yaml-language-server: $schema=../schemas/sink.json
type: alertmanager
urls:
  - ${ALERTMANAGER_URL:-http://127.0.0.1:9093}
labels: {team: ads, severity: page}
