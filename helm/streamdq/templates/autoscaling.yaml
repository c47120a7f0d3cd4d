{{- if .Values.autoscaling.enabled }}
{{- if not .Values.serviceMonitor.enabled }}
{{- fail "autoscaling reads the lag that serviceMonitor collects, so enable that too" }}
{{- end }}
{{- $name := include "streamdq.name" . }}
{{- $selector := printf "{namespace=%q, service=%q}" .Release.Namespace $name -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
{{ include "streamdq.metadata" (list . "" dict) }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ .Values.autoscaling.minReplicas }}
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaling needs prometheusUrl" .Values.autoscaling.prometheusUrl | quote }}
        threshold: {{ int64 .Values.autoscaling.lagPerReplica | quote }}
        # More workers would not help a gate that is paused or waiting.
        query: >-
          sum(streamdq_consumer_lag{{ $selector }}
          unless on (gate) (streamdq_paused{{ $selector }} == 1 or streamdq_waiting{{ $selector }} == 1))
{{- end }}
