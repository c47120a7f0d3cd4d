# yaml-language-server: $schema=../schemas/rules.json
# For Avro records of ad-click.avsc. The schema fixes their shape; these rules judge their values.
event_time: clicked_at
fields:
  click_id:      {type: string, required: true, format: uuid, unique_within: 1h}
  impression_id: {type: string, required: true, format: uuid}
  served_at:     {type: timestamp, required: true}
  clicked_at:    {type: timestamp, required: true, max_delay: 10m, max_future: 1m}
  cost:          {type: number, min: 0, max: 50}
  currency:      {type: string, one_of: [USD, EUR, GBP]}
  device.ip:     {type: string, format: ipv4, sensitive: true}
checks:
  clicked_after_served: {sql: clicked_at >= served_at}
