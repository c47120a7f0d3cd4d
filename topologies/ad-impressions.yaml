# yaml-language-server: $schema=../schemas/topology.json
gate: ad-impressions
source: ads.impressions
clean: ads.impressions.clean  # omit both clean and quarantine to observe only
quarantine: ads.impressions.quarantine
rules: ../rules/ad-impressions.yaml
notify: [../sinks/ads-oncall.yaml]
