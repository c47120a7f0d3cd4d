# yaml-language-server: $schema=../../schemas/topology.json
gate: pipeline-conversions
source: pipeline.conversions
clean: pipeline.conversions.clean
quarantine: pipeline.conversions.quarantine
rules: ../../rules/pipeline/conversions.yaml
