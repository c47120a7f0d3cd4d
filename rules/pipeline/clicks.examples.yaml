# yaml-language-server: $schema=../../schemas/examples.json
timestamp: 2026-01-01T00:00:00Z
examples:
  a valid click:
    record: &valid
      click_id: click-0
      impression_id: imp-1
      occurred_at: 1767225600000
      cost: 0.4
      currency: USD
      device: {ip: 203.0.113.7}
  a missing impression id:
    record: {<<: *valid, impression_id: null}
    fails: [impression_id.required]
  the eleventh click from one address:
    after: &ten_clicks
      - record: {<<: *valid, click_id: click-1}
      - record: {<<: *valid, click_id: click-2}
      - record: {<<: *valid, click_id: click-3}
      - record: {<<: *valid, click_id: click-4}
      - record: {<<: *valid, click_id: click-5}
      - record: {<<: *valid, click_id: click-6}
      - record: {<<: *valid, click_id: click-7}
      - record: {<<: *valid, click_id: click-8}
      - record: {<<: *valid, click_id: click-9}
      - record: {<<: *valid, click_id: click-10}
    record: *valid
    fails: [not_a_bot]
  a click from another address:
    after: *ten_clicks
    record: {<<: *valid, device: {ip: 203.0.113.8}}
  a click after the window:
    after: *ten_clicks
    timestamp: 2026-01-01T00:01:01Z
    record: {<<: *valid, occurred_at: 1767225661000}
