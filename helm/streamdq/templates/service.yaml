apiVersion: v1
kind: Service
{{ include "streamdq.metadata" (list . "" dict) }}
spec:
  selector: {{- include "streamdq.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 6066, targetPort: http}
