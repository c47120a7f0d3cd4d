# yaml-language-server: $schema=../schemas/examples.json
examples:
  a banner on a site:
    record: &banner
      id: r-1
      cur: [USD]
      imp: [{id: "1", bidfloor: 0.5, banner: {w: 300, h: 250}}]
      site: {domain: news.example}
      device: {ip: 203.0.113.7}
  no impressions:
    record: {<<: *banner, imp: []}
    fails: [imp.min_length]
  a negative floor on the second impression:
    record: {<<: *banner, imp: [{id: "1", banner: {}}, {id: "2", bidfloor: -1, banner: {}}]}
    fails: ["imp[].bidfloor.min"]
  a video that names no media types:
    record: {<<: *banner, imp: [{id: "1", video: {w: 640, h: 480}}]}
    fails: [structure]
  a currency that we do not trade in:
    record: {<<: *banner, cur: [USD, XTS]}
    fails: ["cur[].in_file"]
  both a site and an app:
    record: {<<: *banner, app: {bundle: com.example.game}}
    fails: [site_or_app]
  an app with no bundle:
    record: {<<: *banner, site: null, app: {name: Game}}
    fails: [app_has_bundle]
  a request that is sent twice:
    after: [record: *banner]
    record: *banner
    fails: [id.unique_within]
