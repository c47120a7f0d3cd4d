# yaml-language-server: $schema=../../schemas/topology.json
gate: pipeline-clicks
source: pipeline.clicks
clean: pipeline.clicks.clean
quarantine: pipeline.clicks.quarantine
rules: ../../rules/pipeline/clicks.yaml
