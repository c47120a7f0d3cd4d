{{- $existingNames := dict "rules" .Values.existingRulesConfigMap "lib" .Values.existingLibConfigMap }}
{{- range $directory := list "topologies" "rules" "lib" "sinks" }}
{{- if and (index $.Values $directory) (get $existingNames $directory) }}
{{- fail (printf "set %s or existing%sConfigMap, not both" $directory (title $directory)) }}
{{- end }}
{{- if not (get $existingNames $directory) }}
---
apiVersion: v1
kind: ConfigMap
{{ include "streamdq.metadata" (list $ (printf "-%s" $directory) dict) }}
data: {{- index $.Values $directory | toYaml | nindent 2 }}
{{- end }}
{{- end }}
