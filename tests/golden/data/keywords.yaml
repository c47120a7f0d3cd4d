# Every built-in keyword that needs no service.
event_time: at
fields:
  id: {type: string, required: true, unique_within: 1h}
  at: {type: timestamp, max_delay: 10m, max_future: 1m}
  epoch: {type: timestamp, unit: ms, min: "2020-01-01T00:00:00Z"}
  price: {type: number, min: 0, max: 100}
  floor: {type: number}
  quantity: {type: integer}
  active: {type: boolean}
  device: {type: object}
  device.ip: {type: string, format: ipv4, sensitive: true}
  code: {type: string, min_length: 2, max_length: 3, pattern: "^[A-Z]+$"}
  currency: {one_of: [USD, EUR], on_fail: warn}
  country: {in_file: countries.txt}
  email: {format: email}
  tags: {type: list, min_length: 1, max_length: 2}
  "tags[]": {type: string, format: uuid}
  $key: {required: true}
  $headers.via: {one_of: [app]}
checks:
  covers_floor: {sql: price >= floor}
  schema: {json_schema: note.schema.json}
  per_record: {python: "checks.py:check_record"}
  per_batch: {python_batch: "checks.py:check_batch"}
monitors:
  top_price: {measure: max, field: price, window: 1m, every: 1m, max: 100}
