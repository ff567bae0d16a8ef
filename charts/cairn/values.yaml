# Install one release per cluster: its operator serves every namespace.

# The images are REGISTRY/cairn-control-plane:TAG, and for workers cairn-vllm, cairn-sglang and cairn-llamacpp.
image:
  registry: localhost
  # Empty means the chart's appVersion.
  tag: ""
  # Pins images, by the name after "cairn-". For example: {control-plane: "sha256:...", vllm: "sha256:..."}
  digests: {}
  pullPolicy: IfNotPresent
  # Names of Secrets, for the chart's own pods. Workers take theirs from a ModelDeployment's podTemplate.
  pullSecrets: []

# On every object but the CRDs. The labels are on the chart's pods too, so a change restarts Redis, which empties it.
# Labels that the chart or Cairn sets are refused, here and in podLabels.
commonLabels: {}
commonAnnotations: {}

# Where the operator, the routers and Redis run. Workers are placed by their ModelDeployment.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""

crds:
  # When false, apply the repository's crds/ yourself, before each install and upgrade.
  install: true

# The ClusterRoles cairn-view and cairn-edit can join Kubernetes' own, or be bound as they are.
rbac:
  # Whoever has `view` in a namespace reads its ModelDeployments and Teams.
  aggregateToView: true
  # Whoever has `edit` or `admin` in any namespace writes ModelDeployments. So they can take served names that have no
  # owner, and read the prompts sent to those names.
  aggregateToEdit: false

auth:
  # When false, anyone who can reach the endpoint can use it.
  enabled: true

router:
  replicas: 2
  # How long a stopping router may take to finish its streams.
  drainSeconds: 600
  # Origins, such as https://images.example.com, whose URLs a request may give for an image. vLLM fetches them from
  # inside the cluster, and follows redirects. With none, images must be data: URLs.
  mediaOrigins: []
  # Origins, such as https://app.example.com, whose pages may call the endpoint with a key.
  corsOrigins: []
  podLabels: {}
  podAnnotations: {}
  # More variables, as in a container's env.
  env: []
  service:
    annotations: {}
    # ClusterIP, NodePort or LoadBalancer.
    type: ClusterIP
    # 0 lets Kubernetes choose.
    nodePort: 0
  resources:
    requests: {cpu: 50m, memory: 384Mi}

operator:
  # One leads, and the others stand by.
  replicas: 2
  podLabels: {}
  podAnnotations: {}
  env: []
  resources:
    requests: {cpu: 50m, memory: 192Mi}

redis:
  image: docker.io/library/redis:8.2.3
  # Cairn keeps within this, and gives 40% of it to replies, which it keeps for 72 hours. When that is full, the team
  # that holds the most loses those that it used least recently. A change restarts Redis.
  maxMemory: 256mb
  # A claim, so that a restart loses no usage and no reply. `helm uninstall` leaves it.
  persistence:
    # auto gives a new installation one if the cluster has a default storage class. Tools that only render the chart,
    # such as Argo CD, cannot see that, so set true there. Turning it on restarts Redis, which then starts empty.
    enabled: auto
    # Allow four times maxMemory.
    size: 4Gi
    storageClassName: ""
  podLabels: {}
  podAnnotations: {}
  resources:
    requests: {cpu: 50m, memory: 320Mi}
  # Set url or secretName to use your own Redis, which must not be a Redis Cluster, instead of the chart's.
  external:
    url: ""
    # A Secret in the release's namespace that holds the URL, for one with a password.
    secretName: ""
    secretKey: url

ingress:
  enabled: false
  className: ""
  # Empty matches every host.
  host: ""
  tlsSecretName: ""
  # Added to the chart's, which allow ingress-nginx an hour of silence and bodies of 32 MiB.
  # Other controllers need their own settings for both.
  annotations: {}

# A Gateway API route with no time limit. Limits on idle streams and body sizes are the Gateway's own.
httpRoute:
  enabled: false
  # For example: [{name: public, namespace: gateways}]
  parentRefs: []
  hostnames: []

monitoring:
  # Put on the monitors and the rules, for a Prometheus that selects them by label. For example: {release: prometheus}
  labels: {}
  # PodMonitors for the routers and the operator. These and the alerts need the Prometheus operator.
  monitors:
    enabled: false
    interval: 30s
    # ModelDeployments whose workers are scraped too, in namespaces that exist: [{namespace: models, name: flash}]
    workers: []
    # The pods that NetworkPolicies admit to those workers and, also with no monitors, to the operator.
    prometheus:
      namespace: monitoring
      podLabels: {app.kubernetes.io/name: prometheus}
  # A PrometheusRule, from files/alerts.yaml.
  alerts:
    enabled: false
    # Names of alerts to leave out.
    disabled: []
  # A ConfigMap for Grafana's sidecar, from files/dashboard.json.
  dashboard:
    enabled: false
    # Empty means the release's.
    namespace: ""
    labels: {grafana_dashboard: "1"}
