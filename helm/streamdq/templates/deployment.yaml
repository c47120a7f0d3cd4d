{{- $name := include "streamdq.name" . }}
{{- $_ := required "topologies needs at least one file" (keys .Values.topologies | join "") -}}
apiVersion: apps/v1
kind: Deployment
{{ include "streamdq.metadata" (list . "" dict) }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "streamdq.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "streamdq.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- /* Topologies and sinks are read once, so a change replaces the pods. Rules are reloaded in place. */}}
      {{- $checksum := list .Values.topologies .Values.sinks | toJson | sha256sum }}
      annotations: {{- merge (dict "checksum/wiring" $checksum) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [streamdq, run]
          args:
            {{- range $file, $_ := .Values.topologies }}
            - /etc/streamdq/topologies/{{ $file }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: STREAMDQ_HTTP, value: "0.0.0.0:6066"}
            - {name: STREAMDQ_KAFKA, value: {{ required "kafka needs the bootstrap servers" .Values.kafka | quote }}}
            - {name: STREAMDQ_LOG_FORMAT, value: {{ .Values.log.format }}}
            - {name: STREAMDQ_LOG_LEVEL, value: {{ .Values.log.level }}}
            {{- with $secret := .Values.tokensFromSecret }}
            {{- range list "viewer" "operator" }}
            - name: STREAMDQ_{{ upper . }}_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: {{ . }}, optional: true}}
            {{- end }}
            {{- end }}
            {{- range $variable, $value := .Values.env }}
            - {name: {{ quote $variable }}, value: {{ quote $value }}}
            {{- end }}
          {{- with .Values.envFromSecrets }}
          envFrom:
            {{- range . }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 6066}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: topologies, mountPath: /etc/streamdq/topologies, readOnly: true}
            - {name: rules, mountPath: /etc/streamdq/rules, readOnly: true}
            - {name: lib, mountPath: /etc/streamdq/lib, readOnly: true}
            - {name: sinks, mountPath: /etc/streamdq/sinks, readOnly: true}
            {{- if .Values.filesFromSecret }}
            - {name: secrets, mountPath: /etc/streamdq/secrets, readOnly: true}
            {{- end }}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: topologies, configMap: {name: {{ $name }}-topologies}}
        - {name: rules, configMap: {name: {{ .Values.existingRulesConfigMap | default (printf "%s-rules" $name) | quote }}}}
        - {name: lib, configMap: {name: {{ .Values.existingLibConfigMap | default (printf "%s-lib" $name) | quote }}}}
        - {name: sinks, configMap: {name: {{ $name }}-sinks}}
        {{- with .Values.filesFromSecret }}
        - {name: secrets, secret: {secretName: {{ quote . }}, defaultMode: 288}}  # 0440
        {{- end }}
        - {name: tmp, emptyDir: {sizeLimit: 256Mi}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "streamdq.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key := list "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
      {{- with index $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
