# yaml-language-server: $schema=../schemas/sink.json
type: kafka
topic: data-quality.alerts
