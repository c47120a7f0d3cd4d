# A downstream observer of the clean topic. Each bad release upstream lowers its record count.
gate: billing
source: ads.impressions.clean
rules: billing-rules.yaml
delivery: at-least-once
