# docs/deployment.md is the guide. A wrong value stops the install.
# A size is a whole number of MiB or GiB.

# hip (an AMD GPU), cuda (an NVIDIA GPU) or cpu.
backend: hip
# Pods, and so GPUs. Ignored while autoscaling is on.
replicas: 1

image:
  # Where you pushed the image.
  repository: mla-serve
  # By default the chart's appVersion, followed by -rocm, -cuda or -cpu.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The flags of these names in mla-server --help.
server:
  layers: 61
  kvFormat: fp8
  pageTokens: 64
  cacheBytes: auto
  prefixCache: false
  # Such as 64GiB. It counts towards the pod's memory.
  hostCacheBytes: ""
  queueBytes: 1GiB
  receiveBytes: 1GiB
  maxQueueWait: 1s
  # Such as 10m. While it is off, a dead caller's sequences stay, and hold up a drain.
  idleLease: 0
  logLevel: info
  # Flags that the chart has no value for, such as --step-timeout=30s. Only the server checks them.
  extraArgs: []

# The resource of which each pod takes one. By default amd.com/gpu or nvidia.com/gpu; AMD's device
# plugin may name a whole card amd.com/spx_nps1. See "Partitions" in docs/deployment.md.
gpuResource: ""
# Variables for the server's container, as in a pod's spec: for instance AMD_LOG_LEVEL.
env: []

# Cores to request. There is no limit, which would throttle the threads that poll.
cpus: 4
# The memory request and limit. By default, the most that the server can use with these values.
memory: ""

# How long a pod that is being deleted waits for its sequences to end, or saves them. Then it loses
# the rest.
drainSeconds: 3600

# A volume for each pod. A pod then saves in place of draining, and the next one serves its cache.
store:
  enabled: false
  # Nine tenths of it are for pages.
  size: 512GiB
  storageClassName: ""

access:
  # A Secret with tls.crt and tls.key.
  tlsSecret: ""
  # A Secret with ca.crt. Callers then need a certificate that it signed.
  clientCaSecret: ""
  # A Secret whose key `token` has one token a line.
  tokenSecret: ""

# Containers to run beside each server. Each gets its socket and token, named by MLA_TARGET and
# MLA_TOKEN_FILE. Leave it the pod's user, and count its shared memory in its own memory limit. It
# gets SIGTERM as the drain begins, and should then release its sequences.
sidecars: []
sharedMemory:
  enabled: false
  bytes: 4GiB

listen:
  # Of all three ports. 0.0.0.0 serves both IPv4 and IPv6.
  host: 0.0.0.0
  grpcPort: 50051
  # Plaintext, for the probes: `serving` is liveness, and `accepting` is readiness.
  healthPort: 50052
  metricsPort: 9464
# Where a container finds the socket and the secrets.
mountPath: /run/mla

networkPolicy:
  enabled: true
  # NetworkPolicy peers. An empty list admits nobody.
  callers:
    - podSelector:
        matchLabels:
          mla-serve/caller: "true"
  scrapers:
    - namespaceSelector: {}

disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Adds pods when the share of pages in use passes cacheUsedPercent. Needs monitoring.serviceMonitor,
# monitoring.rules, and prometheus-adapter with the values in ../prometheus-adapter.yaml.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 8
  cacheUsedPercent: 70
  # Removes one pod each half hour, however full. That loses the sequences that outlast drainSeconds.
  scaleDown: false

monitoring:
  # These two need the Prometheus Operator. The rules cover every release, so let one install them.
  serviceMonitor: false
  rules: false
  # Labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap labelled for Grafana's dashboard sidecar.
  dashboard: false

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # With hip, the number of the group that owns /dev/kfd on the nodes.
  supplementalGroups: []
  seccompProfile:
    type: RuntimeDefault
podAnnotations: {}
nodeSelector: {}
affinity: {}
tolerations: []
priorityClassName: ""
runtimeClassName: ""
