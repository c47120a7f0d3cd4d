gate: ad-clicks
source: ads.clicks
clean: ads.clicks.clean
quarantine: ads.clicks.quarantine
rules: clicks-rules.yaml
delivery: at-least-once
