# yaml-language-server: $schema=../../schemas/rules.json
include: [common.yaml]
fields:
  click_id: {type: string, required: true, unique_within: 1h}
  cost:     {type: number, required: true, min: 0, max: 50}
  currency: {required: true}
  impression_id:
    type: string
    required: true
    exists_in: {topic: pipeline.impressions.clean, within: 1h, wait: 30s}
checks:
  not_a_bot: {fields: [device.ip], max_count: 10, within: 1m}
