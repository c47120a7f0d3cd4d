# yaml-language-server: $schema=../../schemas/examples.json
timestamp: 2026-01-01T00:00:00Z
examples:
  a valid impression:
    record: &valid
      impression_id: imp-1
      occurred_at: 1767225600000
      publisher: news.example
      price: 2.5
      currency: USD
      device: {ip: 203.0.113.7}
  a currency that the transform repairs:
    record: {<<: *valid, currency: ' usd'}
  a currency that it cannot repair:
    record: {<<: *valid, currency: btc}
    fails: [currency.one_of]
  a missing currency:
    record: {<<: *valid, currency: null}
    fails: [currency.required]
  a blocked publisher:
    record: {<<: *valid, publisher: clickfarm.example}
    fails: [publisher.not_in_file]
  an IPv4 address in a data center:
    record: {<<: *valid, device: {ip: 198.51.100.9}}
    fails: [device.ip.not_in_cidr]
  an IPv6 address in a data center:
    record: {<<: *valid, device: {ip: '2001:db8:dc::1'}}
    fails: [device.ip.not_in_cidr]
  a duplicate:
    after: [record: *valid]
    record: *valid
    fails: [impression_id.unique_within]
