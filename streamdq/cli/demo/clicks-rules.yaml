include: [common-rules.yaml]
fields:
  click_id: {type: string, required: true, format: uuid}
  impression_id:
    type: string
    required: true
    exists_in: {topic: ads.impressions.clean, within: 1m, wait: 2s}
checks:
  not_a_bot: {fields: [device.ip], max_count: 3, within: 10s}
