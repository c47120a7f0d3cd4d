# yaml-language-server: $schema=../schemas/lineage.json
openlineage:
  topic: openlineage.events
  # Alternatively, instead of `topic`:
  # url: http://marquez:5000/api/v1/lineage
  # api_key: ${OPENLINEAGE_API_KEY}
  namespace: ads
