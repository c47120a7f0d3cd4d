# yaml-language-server: $schema=../schemas/topology.json
gate: ad-billing  # without `source` and `rules`, the gate only runs scheduled checks
owner: team:ads
notify: [../sinks/ads-oncall.yaml]
lineage: ../sinks/lineage.yaml
scheduled:
  export:  # yesterday's file should have arrived by 06:00
    cron: 0 6 * * *
    timezone: Europe/Berlin
    last: 1d
    source: ../exports/impressions-{since:%Y-%m-%d}*.jsonl.gz
    rules: ../rules/ad-impressions.yaml
    max_fail_rate: 0.5%
    monitors:
      revenue: {measure: sum, field: price, by: currency, change: {max_drop: 50%}}
  billable:  # the hour that ended five minutes ago
    cron: 5 * * * *
    last: 1h
    delay: 5m
    source: kafka:ads.impressions.clean
    min_records: 1000
  # invoices:  # needs the sql extra
  #   cron: 0 7 * * mon-fri
  #   last: 1d
  #   source: sql:${BILLING_DATABASE_URL}
  #   query: SELECT * FROM invoices WHERE issued_at >= :since AND issued_at < :until
  #   dataset: billing.public.invoices
