fields:
  campaign_id: {type: integer, required: true}
  price:       {type: number, required: true}
monitors:
  volume: {measure: count, window: 5s, every: 1s, min: 1900, owner: billing}
