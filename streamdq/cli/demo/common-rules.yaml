# The library that the impressions gate and the clicks gate include.
fields:
  publisher: {type: string, pattern: '^[a-z0-9.-]+$'}
  currency:  {type: string, one_of: [USD, EUR, GBP]}
  device.ip: {type: string, format: ipv4, sensitive: true}
