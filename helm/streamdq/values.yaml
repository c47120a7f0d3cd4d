image:
  repository: streamdq  # no image is published: build the Dockerfile and push it to your registry
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2  # workers in excess of the partition count are idle

# Maps from file name to content. They are mounted as sibling directories, so ../rules/NAME resolves.
topologies: {}  # at least one; each is run
rules: {}  # including the schemas, tables and Python checks that the rules reference
lib: {}  # rule files that others include as ../lib/NAME, and the files that they reference
sinks: {}
existingRulesConfigMap: ""  # instead of `rules`
existingLibConfigMap: ""  # instead of `lib`

kafka: ""  # bootstrap servers; required

# Secrets are referenced by name; their contents never appear in values.
envFromSecrets: []  # each key becomes a variable: STREAMDQ_REDIS, STREAMDQ_REGISTRY, STREAMDQ_MASK_KEY, any ${NAME} in the files
tokensFromSecret: ""  # keys: viewer, operator (both optional); without a token the API rejects requests
filesFromSecret: ""  # mounted at /etc/streamdq/secrets, for properties files and certificates
env: {}  # such as STREAMDQ_KAFKA_CONFIG: /etc/streamdq/secrets/kafka.properties
extraArgs: []  # for `streamdq run`

log:
  format: json
  level: info

resources:  # during a backlog, a pod runs up to one process for each core and each GB of its limits
  requests: {cpu: "1", memory: 512Mi}
  limits: {memory: 2Gi}

serviceAccountName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# serviceMonitor and prometheusRule require the Prometheus Operator. `labels` must match your Prometheus's selectors.
serviceMonitor:
  enabled: false
  interval: 5s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

dashboards:  # a ConfigMap for Grafana's sidecar
  enabled: false
  labels: {grafana_dashboard: "1"}

autoscaling:  # on lag; needs KEDA and serviceMonitor
  enabled: false
  prometheusUrl: ""
  minReplicas: 2
  maxReplicas: 6
  lagPerReplica: 500000
