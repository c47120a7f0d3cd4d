route:
  receiver: nobody  # severity info: a sink already pages for these alerts
  group_by: [gate]  # one cause often fires several monitors of a gate
  group_wait: 5s
  routes:
    - {receiver: pager, matchers: [severity = page]}
    - {receiver: tickets, matchers: [severity = ticket]}
# Add your integrations. Until then, alerts appear only in the Alertmanager UI.
receivers:
  - name: pager
  - name: tickets
  - name: nobody
