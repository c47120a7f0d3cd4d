# yaml-language-server: $schema=../../schemas/rules.json
include: [common.yaml]
fields:
  impression_id: {type: string, required: true, unique_within: 1h}
  publisher:     {type: string, required: true, not_in_file: blocked-publishers.txt}
  price:         {type: number, required: true, min: 0, max: 100}
  currency:      {required: true}
