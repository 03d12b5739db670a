{{- if .Values.networkPolicy.enabled }}
# The health port needs no rule: a pod's own node can always reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mla.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mla.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $port, $peers := dict "grpc" .Values.networkPolicy.callers "metrics" .Values.networkPolicy.scrapers }}
    {{- /* A rule with no peers would admit everybody. */}}
    {{- if $peers }}
    - ports:
        - port: {{ get $.Values.listen (printf "%sPort" $port) }}
      from:
        {{- toYaml $peers | nindent 8 }}
    {{- end }}
    {{- end }}
{{- end }}
