apiVersion: 1
providers:
  - name: streamdq
    type: file
    options: {path: /etc/dashboards}
