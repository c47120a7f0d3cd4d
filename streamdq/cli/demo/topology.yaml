gate: ad-impressions
source: ads.impressions
clean: ads.impressions.clean
quarantine: ads.impressions.quarantine
rules: rules.yaml
delivery: at-least-once  # the embedded broker accepts transaction requests but does not implement them
