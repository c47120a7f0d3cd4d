# The claims spec and the monitor signatures include field types, so each type is in an id or a monitor.
fields:
  id: {type: string, required: true, unique_within: 1h}
  price: {type: number, min: 0}
  latency: {type: number}
  quantity: {type: integer}
  active: {type: boolean}
  at: {type: timestamp, unit: ms}
  day: {type: timestamp}
  currency: {one_of: [USD]}
  tags: {type: list}
  device: {type: object}
  extra: {required: true}
checks:
  every_type: {fields: [id, latency, quantity, active, at, day, extra], unique_within: 2h}
event_time: at
monitors:
  top_price: {measure: max, field: price, window: 5m, every: 1m, min: -10, max: 100}
  latency: {measure: mean, field: latency, window: 1m, every: 1m, anomaly: true}
  volume: {measure: sum, field: quantity, window: 5m, every: 1m, max: 1000}
  growth: {measure: p95, field: quantity, window: 5m, every: 1m, change: {max_rise: 100%}}
  untagged: {measure: null_rate, field: tags, by: active, window: 5m, every: 1m, max: 100%}
  no_device: {measure: null_rate, field: device, window: 5m, every: 1m, max: 100%}
  extras: {measure: distinct, field: extra, by: currency, window: 5m, every: 1m, max: 1000}
  rejects: {measure: fail_rate, rule: price.min, window: 5m, every: 1m, max: 100%}
  delay: {measure: max, field: $delay, window: 5m, every: 1m, max: 1h}
