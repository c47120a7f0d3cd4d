# yaml-language-server: $schema=../schemas/topology.json
gate: openrtb
source: rtb.bid-requests
clean: rtb.bid-requests.clean
quarantine: rtb.bid-requests.quarantine
rules: ../rules/openrtb.yaml
