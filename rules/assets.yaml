# yaml-language-server: $schema=../schemas/rules.json
fields:
  asset_id:  {type: string, required: true}
  latitude:  {type: number, required: true, min: -90, max: 90}
  longitude: {type: number, required: true, min: -180, max: 180}
  location:  {type: string, required: true, one_of: [onshore, offshore]}
checks:
  location_matches_map: {python_batch: onshore.py:location_matches}
