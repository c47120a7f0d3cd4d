# Severities: `page` is urgent, `ticket` is not, and `info` duplicates an alert that a sink already pages for.
# `namespace` distinguishes gates with the same name on Kubernetes, and is absent elsewhere.
# A shadow run, whose gate is GATE.shadow, raises no alert.
groups:
  - name: streamdq-data
    interval: 2s
    rules:
      # A monitor has no series while it moves between workers or Kafka is down. Keep its last value meanwhile,
      # so that one incident does not resolve and page again.
      - record: monitor:streamdq_monitor_firing:last
        expr: |
          max by (namespace, gate, monitor, kind, paged_by) (streamdq_monitor_firing{gate!~".+[.]shadow"})
          or on (namespace, gate, monitor)
          max by (namespace, gate, monitor, kind, paged_by) (last_over_time(streamdq_monitor_firing{gate!~".+[.]shadow"}[15m]))

      - alert: StreamdqBadData
        expr: monitor:streamdq_monitor_firing:last{kind="bad_data"} == 1
        labels: &unless_a_sink_pages
          severity: '{{ if eq $labels.paged_by "sink" }}info{{ else }}page{{ end }}'
        annotations:
          summary: The monitor {{ $labels.monitor }} of {{ $labels.gate }} finds bad data.
          runbook: docs/runbook.md#streamdqbaddata
      - alert: StreamdqNoData
        expr: monitor:streamdq_monitor_firing:last{kind="no_data"} == 1
        labels: *unless_a_sink_pages
        annotations:
          summary: The monitor {{ $labels.monitor }} of {{ $labels.gate }} finds low or anomalous traffic.
          runbook: docs/runbook.md#streamdqnodata
      - alert: StreamdqLateData
        expr: monitor:streamdq_monitor_firing:last{kind="late_data"} == 1
        labels: *unless_a_sink_pages
        annotations:
          summary: The monitor {{ $labels.monitor }} of {{ $labels.gate }} finds late data.
          runbook: docs/runbook.md#streamdqlatedata

      # The built-in monitors.
      - alert: StreamdqSourceExpiring
        expr: monitor:streamdq_monitor_firing:last{kind="source_expiring"} == 1
        labels: *unless_a_sink_pages
        annotations:
          summary: The unread records of {{ $labels.gate }} have reached half of the source's retention.
          runbook: docs/runbook.md#streamdqsourceexpiring
      - alert: StreamdqSourceRecordsLost
        expr: monitor:streamdq_monitor_firing:last{kind="source_lost"} == 1
        labels: *unless_a_sink_pages
        annotations: &source_records_lost
          summary: The source topic of {{ $labels.gate }} lost records to retention or truncation.
          runbook: docs/runbook.md#streamdqsourcerecordslost
      # For a gate whose monitor leader is not running.
      - alert: StreamdqSourceRecordsLost
        expr: |
          sum by (namespace, gate) (increase(streamdq_source_records_lost_total{gate!~".+[.]shadow"}[1h])) > 0
          unless on (namespace, gate) monitor:streamdq_monitor_firing:last{kind="source_lost"}
        for: 1m
        labels: {severity: page, source: rules}
        annotations: *source_records_lost
      - alert: StreamdqQuarantineExpiring
        expr: monitor:streamdq_monitor_firing:last{kind="quarantine_expiring"} == 1
        labels: *unless_a_sink_pages
        annotations:
          summary: Kafka may delete open quarantined records of {{ $labels.gate }} within a week.
          runbook: docs/runbook.md#streamdqquarantineexpiring
      # Always a page, because the sink may reject this alert too.
      - alert: StreamdqAlertsDropped
        expr: monitor:streamdq_monitor_firing:last{kind="alerts_dropped"} == 1
        labels: {severity: page}
        annotations:
          summary: An alert of {{ $labels.gate }} was rejected by a sink, or dropped from a full outbox.
          runbook: docs/runbook.md#streamdqalertsdropped

      # The next three alerts need no monitor, and are suppressed by a monitor of the same kind. Lateness is measured
      # by max_delay rules, because the latency histogram also rises while the gate processes a backlog.
      - alert: StreamdqLateData
        expr: |
          sum by (namespace, gate) (increase(streamdq_rule_failures_total{rule=~".+[.]max_delay", gate!~".+[.]shadow"}[1m])) > 10
          and
          sum by (namespace, gate) (increase(streamdq_rule_failures_total{rule=~".+[.]max_delay"}[1m]))
          > 0.05 * sum by (namespace, gate) (increase(streamdq_rule_checks_total{rule=~".+[.]max_delay"}[1m]))
          unless on (namespace, gate) monitor:streamdq_monitor_firing:last{kind="late_data"}
        labels: {severity: page, source: rules}
        annotations:
          summary: Over 5% of the records of {{ $labels.gate }} break max_delay.
          runbook: docs/runbook.md#streamdqlatedata
      - alert: StreamdqBadData
        expr: |
          sum by (namespace, gate) (rate(streamdq_records_total{outcome="quarantined", gate!~".+[.]shadow"}[1m]))
          - (
            sum by (namespace, gate) (rate(streamdq_rule_failures_total{rule=~".+[.]max_delay"}[1m]))
            or 0 * sum by (namespace, gate) (streamdq_records_total)
          )
          > 0.1 * sum by (namespace, gate) (rate(streamdq_records_total{outcome!="skipped"}[1m]))
          unless on (namespace, gate) (
            streamdq_monitor_broken_groups > 0
            and on (namespace, gate, monitor) monitor:streamdq_monitor_firing:last{kind="bad_data"}
          )
        for: 5m
        labels: {severity: page, source: rules}
        annotations:
          summary: Over 10% of the records of {{ $labels.gate }} are quarantined, excluding late records.
          runbook: docs/runbook.md#streamdqbaddata
      - alert: StreamdqNoData
        expr: |
          sum by (namespace, gate) (rate(streamdq_records_total{gate!~".+[.]shadow"}[1m])) == 0
          and sum by (namespace, gate) (streamdq_consumer_lag) == 0
          and sum by (namespace, gate) (streamdq_assigned_partitions) > 0
          unless on (namespace, gate) (streamdq_paused == 1 or streamdq_waiting == 1)
          unless on (namespace, gate) monitor:streamdq_monitor_firing:last{kind="no_data"}
        for: 15m
        labels: {severity: ticket, source: rules}
        annotations:
          summary: No records have reached {{ $labels.gate }} for 15 minutes.
          runbook: docs/runbook.md#streamdqnodata

  - name: streamdq-gates
    interval: 15s
    rules:
      - alert: StreamdqGateBehind
        expr: |
          sum by (namespace, gate) (streamdq_consumer_lag{gate!~".+[.]shadow"})
          > 60 * sum by (namespace, gate) (rate(streamdq_records_total[1m]))
          unless on (namespace, gate) (streamdq_paused == 1 or streamdq_waiting == 1)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The backlog of {{ $labels.gate }} is over a minute of work.
          runbook: docs/runbook.md#streamdqgatebehind
      - alert: StreamdqGateWaiting
        expr: max by (namespace, gate, dependency) (streamdq_waiting{gate!~".+[.]shadow"}) == 1
        for: 1m
        labels: {severity: page}
        annotations:
          summary: '{{ $labels.gate }} is waiting for {{ $labels.dependency }}.'
          runbook: docs/runbook.md#streamdqgatewaiting
      # Only a ticket: a monitor that pauses a gate already pages, and an operator's pause is intentional.
      - alert: StreamdqGatePaused
        expr: max by (namespace, gate) (streamdq_paused) == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: '{{ $labels.gate }} is paused.'
          runbook: docs/runbook.md#streamdqgatepaused
      - alert: StreamdqGateDown
        expr: |
          max by (namespace, gate) (last_over_time(streamdq_assigned_partitions{gate!~".+[.]shadow"}[1d]))
          unless on (namespace, gate) (streamdq_assigned_partitions > 0 or streamdq_waiting == 1)
          or absent_over_time(streamdq_assigned_partitions[1d])
        for: 1m
        labels: {severity: page}
        annotations:
          summary: No worker is running {{ or $labels.gate "any gate" }}.
          runbook: docs/runbook.md#streamdqgatedown
      # Records are resolved in order, so a lag above what was deferred in 10 minutes includes an older record.
      # Each record takes up to two offsets, because a transaction marker may follow it.
      - alert: StreamdqDeferredRecordsPending
        expr: |
          max by (namespace, gate) (streamdq_deferred_lag{gate!~".+[.]shadow"}) > 0
          and max by (namespace, gate) (streamdq_deferred_lag offset 10m) > 0
          unless on (namespace, gate) (
            max by (namespace, gate) (streamdq_deferred_lag)
            <= 2 * sum by (namespace, gate) (increase(streamdq_deferred_records_total[10m]))
          )
          unless on (namespace, gate) (streamdq_paused == 1 or streamdq_waiting == 1)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Deferred records of {{ $labels.gate }} have been pending for over 10 minutes.
          runbook: docs/runbook.md#streamdqdeferredrecordspending
      - alert: StreamdqSinkFailing
        expr: max by (namespace, gate, sink) (streamdq_alerts_waiting) > 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The sink {{ $labels.sink }} is not accepting the alerts of {{ $labels.gate }}.
          runbook: docs/runbook.md#streamdqsinkfailing
      - alert: StreamdqRulesRefused
        expr: max by (namespace, gate) (streamdq_rules_invalid{gate!~".+[.]shadow"}) == 1
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: The rule files of {{ $labels.gate }} are invalid, so older rules are running.
          runbook: docs/runbook.md#streamdqrulesrefused
