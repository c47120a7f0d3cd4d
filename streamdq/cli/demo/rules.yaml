# With its library, the fields and checks of rules/ad-impressions.yaml, with shorter windows for the demo.
include: [common-rules.yaml]
event_time: served_at
fields:
  impression_id: {type: string, required: true, format: uuid, unique_within: 1m}
  served_at:     {type: timestamp, unit: ms, required: true, max_delay: 10m, max_future: 1m}
  price:         {type: number, required: true, min: 0, max: 100}
  floor:         {type: number}
checks:
  price_covers_floor: {sql: price >= floor}
  known_browser:      {field: device.ua, pattern: '^Mozilla/', on_fail: warn, sample: 1%}
monitors:
  rejects:  {measure: fail_rate, window: 5s, every: 1s, max: 15%, owner: ads-platform}
  traffic:  {measure: count, window: 5s, every: 1s, min: 500}
  lateness: {measure: p95, field: $delay, window: 10s, max: 5s}
  cpm:      {measure: mean, field: price, window: 10s, anomaly: true}
