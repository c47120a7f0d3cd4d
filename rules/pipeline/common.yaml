# yaml-language-server: $schema=../../schemas/rules.json
event_time: occurred_at
transform:
  - currency = upper(trim(currency))
fields:
  occurred_at: {type: timestamp, unit: ms, required: true, max_delay: 10m, max_future: 1m}
  currency:    {type: string, one_of: [USD, EUR, GBP]}
  device.ip:   {required: true, not_in_cidr: datacenters.txt, sensitive: true, mask: hash}
monitors:
  rejects: {measure: fail_rate, window: 5m, max: 5%, min_records: 1000}
