# yaml-language-server: $schema=../../schemas/topology.json
gate: pipeline-impressions
source: pipeline.impressions
clean: pipeline.impressions.clean
quarantine: pipeline.impressions.quarantine
rules: ../../rules/pipeline/impressions.yaml
