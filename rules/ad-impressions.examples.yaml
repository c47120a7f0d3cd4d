# yaml-language-server: $schema=../schemas/examples.json
timestamp: 2026-01-01T00:00:00Z
examples:
  a good impression:
    record: &good
      impression_id: 123e4567-e89b-12d3-a456-426614174000
      served_at: 1767225600000
      price: 2.5
      floor: 1
      publisher: news.example
      currency: USD
      device: {ip: 203.0.113.7, ua: Mozilla/5.0}
  a negative price:
    record: {<<: *good, price: -1}
    fails: [price.min, price_covers_floor]
  a price as text:
    record: {<<: *good, price: "2.5"}
    fails: [price.type]
  a time in seconds:
    record: {<<: *good, served_at: 1767225600}
    fails: [served_at.max_delay]
  a script for a browser:
    record: {<<: *good, device: {ua: curl/8.5}}
    fails: [known_browser]
  a second copy:
    after: [record: *good]
    record: *good
    fails: [impression_id.unique_within]
  a record that was cut short:
    record: '{"impression_id": "123e'
    fails: [decode]
