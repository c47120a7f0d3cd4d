# yaml-language-server: $schema=../schemas/examples.json
timestamp: 2026-01-01T00:00:00Z
examples:
  a good click:
    record: &good
      click_id: 123e4567-e89b-12d3-a456-426614174000
      impression_id: 123e4567-e89b-12d3-a456-426614174001
      served_at: 2025-12-31T23:59:50Z
      clicked_at: 2026-01-01T00:00:00Z
      cost: 0.35
      currency: USD
      device: {ip: 203.0.113.7}
  a click before its impression:
    record: {<<: *good, click_id: 123e4567-e89b-12d3-a456-426614174002, clicked_at: 2025-12-31T23:59:00Z}
    fails: [clicked_after_served]
  a currency that the schema allows and billing does not:
    record: {<<: *good, click_id: 123e4567-e89b-12d3-a456-426614174003, currency: UNKNOWN}
    fails: [currency.one_of]
