# yaml-language-server: $schema=../schemas/rules.json
event_time: served_at
fields:
  impression_id: {type: string, required: true, format: uuid, unique_within: 1h}
  served_at:     {type: timestamp, unit: ms, required: true, max_delay: 10m, max_future: 1m}
  price:         {type: number, required: true, min: 0, max: 100}
  floor:         {type: number}
  publisher:     {type: string, pattern: '^[a-z0-9.-]+$'}
  currency:      {type: string, one_of: [USD, EUR, GBP]}
  device.ip:     {type: string, format: ipv4, sensitive: true}
checks:
  price_covers_floor: {sql: price >= floor}
  known_browser:      {field: device.ua, pattern: '^Mozilla/', on_fail: warn, sample: 1%}
monitors:
  traffic: {measure: count, window: 5m, every: 1m, min: 1000}
  rejects: {measure: fail_rate, by: publisher, window: 1m, max: 5%, min_records: 1000}
  cpm:     {measure: mean, field: price, window: 15m, anomaly: true}
