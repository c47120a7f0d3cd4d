{{- if .Values.disruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "streamdq.metadata" (list . "" dict) }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  # No worker is ready while Kafka is down, which must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "streamdq.selector" . | nindent 6 }}
{{- end }}
