# yaml-language-server: $schema=../schemas/rules.json
# Bid requests of OpenRTB 2.5 and 2.6.
fields:
  id:                {type: string, required: true, min_length: 1, unique_within: 10m}
  imp:               {type: list, required: true, min_length: 1}
  imp[].id:          {type: string, required: true}
  imp[].bidfloor:    {type: number, min: 0}
  imp[].bidfloorcur: {type: string, in_file: openrtb-currencies.txt}
  cur[]:             {type: string, in_file: openrtb-currencies.txt}
  tmax:              {type: integer, min: 1}
  site:              {type: object}
  app:               {type: object}
  device.ip:         {type: string, format: ipv4, sensitive: true}
  device.ifa:        {type: string, sensitive: true}
  device.geo:        {type: object, sensitive: true}
  device.geo.lat:    {type: number, min: -90, max: 90}
  device.geo.lon:    {type: number, min: -180, max: 180}
  user:              {type: object, sensitive: true}
checks:
  structure:      {json_schema: openrtb-bid-request.schema.json}
  site_or_app:    {sql: site is null or app is null}
  app_has_bundle: {field: app.bundle, required: true, when: app is not null, on_fail: warn}
