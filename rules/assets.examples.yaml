# yaml-language-server: $schema=../schemas/examples.json
examples:
  a well in Texas:
    record: {asset_id: w-1, latitude: 31.9, longitude: -102.1, location: onshore}
  a platform in the North Sea:
    record: {asset_id: p-1, latitude: 56.5, longitude: 3.2, location: offshore}
  a platform in the Caspian Sea, which is a lake:
    record: {asset_id: p-3, latitude: 40.0, longitude: 51.3, location: offshore}
  onshore in the Southern Ocean:
    record: {asset_id: w-2, latitude: -60, longitude: -30, location: onshore}
    fails: [location_matches_map]
  offshore in Paris:
    record: {asset_id: p-2, latitude: 48.85, longitude: 2.35, location: offshore}
    fails: [location_matches_map]
  on the pier at Brighton, onshore:
    record: {asset_id: t-1, latitude: 50.816, longitude: -0.137, location: onshore}
  on the pier at Brighton, offshore:
    record: {asset_id: t-1, latitude: 50.816, longitude: -0.137, location: offshore}
  at the North Pole, on the date line:
    record: {asset_id: b-1, latitude: 90, longitude: 180, location: offshore}
  latitude and longitude swapped:
    record: {asset_id: w-1, latitude: -102.1, longitude: 31.9, location: onshore}
    fails: [latitude.min]
