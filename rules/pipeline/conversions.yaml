# yaml-language-server: $schema=../../schemas/rules.json
include: [common.yaml]
fields:
  conversion_id: {type: string, required: true, unique_within: 1d}
  type:          {type: string}
  email:         {sensitive: true, mask: remove}
  click_id:
    type: string
    required: true
    exists_in: {topic: pipeline.clicks.clean, within: 1d, wait: 1m}
variants:
  by: type
  cases:
    purchase:
      fields:
        amount:   {type: decimal, scale: 2, required: true, min: 0.01}
        currency: {required: true}
    signup:
      fields:
        email: {required: true, format: email}
    install:
      fields:
        platform: {required: true, one_of: [android, ios]}
