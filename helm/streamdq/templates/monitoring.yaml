{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "streamdq.metadata" (list . "" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "streamdq.selector" . | nindent 6 }}
  endpoints:
    - {port: http, path: /metrics, interval: {{ .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "streamdq.metadata" (list . "" .Values.prometheusRule.labels) }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
{{ include "streamdq.metadata" (list . "-dashboards" .Values.dashboards.labels) }}
data:
  {{- /* The prefix avoids name collisions: the sidecar writes every ConfigMap's files to one directory. */}}
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  streamdq-{{ base $path }}: | {{- $.Files.Get $path | nindent 4 }}
  {{- end }}
{{- end }}
