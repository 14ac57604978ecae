# docs/helm.md says how to install and upgrade. values.schema.json refuses a misspelt key.

# Build it from deploy/Dockerfile. It serves every part.
image:
  repository: sandfleet
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must be in both namespaces.
  pullSecrets: []

# It cannot be changed later.
region: local

nats:
  # 3, or 1 for a trial. It cannot be changed later.
  replicas: 3
  # A whole reference, to hold NATS back while the rest is upgraded.
  image: ""
  # Kubernetes refuses a later change of these two: resize the claims themselves.
  storage: 50Gi
  storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  # Each part below also takes these.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []

server:
  replicas: 2
  # The text of sandfleet.toml. Put keys, such as those of S3, in a Secret, and name it in envFrom.
  settings: ""
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 512Mi}

# `sandfleet kubernetes`, which serves Sandbox, SandboxClaim, SandboxTemplate and SandboxWarmPool.
sandboxApi:
  enabled: true
  replicas: 2
  # The namespaces that may have sandboxes, such as [ci, "team-*"]. The default is all.
  namespaces: []
  # Whether the cluster's roles view, edit and admin cover these kinds.
  aggregateRoles: true
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# Agents are privileged, so they are kept apart from the control plane's secrets.
workers:
  # The default is the release's namespace and "-workers".
  namespace: ""
  createNamespace: true

# One agent on each node that has the label. It offers its whole node, or else its resources.limits.
agent:
  enabled: true
  pool: default
  # More flags of `sandfleet agent`.
  args: []
  # A stopped agent waits this long for sandboxes that can neither move nor hibernate. They then end with its Pod.
  drainSeconds: 900
  # So an upgrade replaces no agent, unless you choose {type: RollingUpdate}. With Helm 4, upgrade with --wait=legacy.
  updateStrategy: {type: OnDelete}
  # The node's identity and token outlast its Pods there.
  hostPath: /var/lib/sandfleet-agent
  # The default is {sandfleet/worker: "true"}, and a taint with that key is tolerated.
  nodeSelector: {}
  resources:
    requests: {cpu: 100m, memory: 512Mi}

# Pools whose machines are Pods, by name. Each has an executor, and takes `args` and `drainSeconds` too.
#   ci:
#     settings: {min_machines: 0, max_machines: 20, groups: {small: {cpu_millis: 4000, memory_mib: 8192}}}
#     nodeSelector: {sandfleet/machines: "true"}
#     unschedulableTimeout: 3m
executors: {}

# The executors' own Pods.
executor:
  resources:
    requests: {cpu: 50m, memory: 64Mi}

# It makes the secrets and tokens after each install or upgrade, and renews them on this schedule.
setup:
  schedule: "17 3 * * *"
  resources:
    requests: {cpu: 50m, memory: 64Mi}

networkPolicies:
  enabled: true
  # The metrics of agents, executors and the Sandbox API take no token, so only these may ask.
  monitoring:
    - namespaceSelector:
        matchLabels: {sandfleet/monitoring: "true"}
