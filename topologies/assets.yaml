# yaml-language-server: $schema=../schemas/topology.json
gate: assets
source: assets.positions
clean: assets.positions.clean
quarantine: assets.positions.quarantine
rules: ../rules/assets.yaml
validation: {requests: assets.validation.requests, responses: assets.validation.responses}
