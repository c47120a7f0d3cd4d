global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
alerting:
  alertmanagers:
    - static_configs: [{targets: ["alertmanager:9093"]}]
scrape_configs:
  - job_name: streamdq
    static_configs: [{targets: ["worker:6066"]}]
