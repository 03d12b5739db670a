{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "mla.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  # Makes the job "mla-serve", which the alerts expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      {{- include "mla.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 5s
      relabelings:
        # A pod's name outlives its address, so one that is replaced shows as a restart.
        - action: replace
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
          targetLabel: instance
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mla.metadata" . | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  groups:
    {{- range $path, $_ := .Files.Glob "rules/*.yml" }}
    {{- toYaml ($.Files.Get $path | fromYaml).groups | nindent 4 }}
    {{- else }}
    {{- fail "the chart's link to deploy/prometheus/rules is broken; use `helm package` to copy the chart" }}
    {{- end }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mla.metadata" . | nindent 2 }}
    grafana_dashboard: "1"
data:
  mla-serve.json: {{ .Files.Get "dashboards/mla-serve.json" | required "the chart's link to deploy/grafana/dashboards is broken; use `helm package` to copy the chart" | toJson }}
{{- end }}
