{{/* Truncated so that the name stays within the length limit with a suffix. */}}
{{- define "streamdq.name" -}}
{{- ternary .Release.Name (printf "%s-streamdq" .Release.Name) (contains "streamdq" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "streamdq.selector" -}}
app.kubernetes.io/name: streamdq
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "streamdq.labels" -}}
{{ include "streamdq.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes a list: the root context, a suffix for the name, and additional labels. */}}
{{- define "streamdq.metadata" -}}
{{- $root := index . 0 -}}
metadata:
  name: {{ include "streamdq.name" $root }}{{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- merge (include "streamdq.labels" $root | fromYaml) (index . 2) | toYaml | nindent 4 }}
{{- end -}}
