# yaml-language-server: $schema=../schemas/topology.json
gate: ad-clicks
source: ads.clicks
clean: ads.clicks.clean
quarantine: ads.clicks.quarantine
rules: ../rules/ad-clicks.yaml
format: avro  # needs STREAMDQ_REGISTRY; for a topic without framing: {type: avro, schema: ../rules/ad-click.avsc}
