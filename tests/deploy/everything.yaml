# Values that turn on all of the chart.
replicas: 3
image:
  repository: registry.example.com/mla-serve
  pullSecrets: [registry]
server:
  idleLease: 10m
  prefixCache: true
  hostCacheBytes: 64MiB
  extraArgs: [--step-timeout=90s]
gpuResource: amd.com/spx_nps1
env:
  - {name: AMD_LOG_LEVEL, value: "1"}
access:
  tlsSecret: server-tls
  clientCaSecret: callers-ca
  tokenSecret: tokens
sharedMemory:
  enabled: true
sidecars:
  - name: orchestrator
    image: registry.example.com/orchestrator
    env:
      - {name: MODEL, value: deepseek}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
autoscaling:
  enabled: true
  scaleDown: true
monitoring:
  serviceMonitor: true
  rules: true
  dashboard: true
  labels: {release: prometheus}
podSecurityContext:
  supplementalGroups: [992]
podAnnotations: {example.com/note: "a: b"}
nodeSelector: {example.com/gpu: mi355x}
tolerations:
  - {key: example.com/reserved, operator: Exists}
