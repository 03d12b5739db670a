{{- define "mla.args" -}}
{{- $server := .Values.server -}}
{{- $listen := .Values.listen -}}
{{- $access := .Values.access -}}
{{- if and $access.clientCaSecret (not $access.tlsSecret) -}}
  {{- fail "access.clientCaSecret needs access.tlsSecret" -}}
{{- end -}}
{{- if ne 3 (list (int $listen.grpcPort) (int $listen.healthPort) (int $listen.metricsPort) | uniq | len) -}}
  {{- fail "listen.grpcPort, listen.healthPort and listen.metricsPort must differ" -}}
{{- end -}}
{{- if lt (include "mla.mebibytes" $server.receiveBytes | int) 512 -}}
  {{- fail (printf "server.receiveBytes is %s, expected at least 512MiB" $server.receiveBytes) -}}
{{- end -}}
{{- $rowBytes := get (dict "bf16" 1152 "fp8" 580 "mxfp4" 306 "flashmla" 656) $server.kvFormat -}}
{{- $pageMebibytes := divf (mul $server.layers $server.pageTokens $rowBytes) 1048576 | ceil | int -}}
{{- if and (ne $server.cacheBytes "auto") (lt (include "mla.mebibytes" $server.cacheBytes | int) $pageMebibytes) -}}
  {{- fail (printf "server.cacheBytes is %s, expected at least the %dMiB of one page" $server.cacheBytes $pageMebibytes) -}}
{{- end -}}
{{- /* These would go behind the back of the probes, the drain, the Service or the memory limit. */ -}}
{{- $ours := list "backend" "cache-bytes" "host-cache-bytes" "store-dir" "store-bytes" "queue-bytes" "receive-bytes" "allow-shared-memory" "shared-memory-bytes" "listen" "local-listen" "health-listen" "metrics-listen" "token-file" -}}
{{- range $server.extraArgs -}}
  {{- $flag := splitList "=" . | first -}}
  {{- if has (trimPrefix "--" $flag) $ours -}}
    {{- fail (printf "server.extraArgs has %s; set it through the chart's own value" $flag) -}}
  {{- end -}}
{{- end -}}
- --backend={{ .Values.backend }}
- --layers={{ $server.layers }}
- --kv-format={{ $server.kvFormat }}
- --page-tokens={{ $server.pageTokens }}
- --cache-bytes={{ $server.cacheBytes }}
- --queue-bytes={{ $server.queueBytes }}
- --receive-bytes={{ $server.receiveBytes }}
- --max-queue-wait={{ $server.maxQueueWait }}
- --idle-lease={{ $server.idleLease }}
- --log-level={{ $server.logLevel }}
- --listen={{ $listen.host }}:{{ $listen.grpcPort }}
- --health-listen={{ $listen.host }}:{{ $listen.healthPort }}
- --metrics-listen={{ $listen.host }}:{{ $listen.metricsPort }}
- --local-listen={{ include "mla.socket" . }}
{{- if $server.prefixCache }}
- --prefix-cache
{{- end }}
{{- with $server.hostCacheBytes }}
- --host-cache-bytes={{ . }}
{{- end }}
{{- if (.Values.store).enabled }}
- --store-dir={{ .Values.mountPath }}/store
- --store-bytes={{ div (mul 9 (include "mla.mebibytes" .Values.store.size)) 10 }}MiB
{{- end }}
{{- if eq .Values.backend "cpu" }}
- --cpu-threads={{ .Values.cpus }}
{{- end }}
{{- if .Values.sharedMemory.enabled }}
- --allow-shared-memory
- --shared-memory-bytes={{ .Values.sharedMemory.bytes }}
{{- end }}
{{- if $access.tlsSecret }}
- --tls-cert={{ .Values.mountPath }}/tls/tls.crt
- --tls-key={{ .Values.mountPath }}/tls/tls.key
{{- end }}
{{- if $access.clientCaSecret }}
- --tls-client-ca={{ .Values.mountPath }}/client-ca/ca.crt
{{- end }}
{{- if $access.tokenSecret }}
- --token-file={{ .Values.mountPath }}/token/token
{{- end }}
{{- range $server.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end -}}

{{/* What a caller inside the pod needs: the preStop hook, `kubectl exec` or a sidecar. */}}
{{- define "mla.caller" -}}
env:
  - name: MLA_TARGET
    value: {{ include "mla.socket" . }}
  {{- if .Values.access.tokenSecret }}
  - name: MLA_TOKEN_FILE
    value: {{ .Values.mountPath }}/token/token
  {{- end }}
volumeMounts:
  - name: socket
    mountPath: {{ .Values.mountPath }}
  {{- if .Values.access.tokenSecret }}
  - name: token
    mountPath: {{ .Values.mountPath }}/token
    readOnly: true
  {{- end }}
{{- end -}}

{{- define "mla.serverContainer" -}}
name: server
image: {{ include "mla.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
args:
  {{- include "mla.args" . | nindent 2 }}
{{- range .Values.env }}
  {{- if hasPrefix "MLA_" .name }}
    {{- fail (printf "env has %s, which is a flag; set it through the chart's own value or server.extraArgs" .name) }}
  {{- end }}
{{- end }}
{{- $caller := include "mla.caller" . | fromYaml }}
env:
  {{- concat $caller.env (.Values.env | default list) | toYaml | nindent 2 }}
volumeMounts:
  {{- toYaml $caller.volumeMounts | nindent 2 }}
  # ROCm writes temporary files as it starts.
  - name: tmp
    mountPath: /tmp
  {{- if (.Values.store).enabled }}
  - name: store
    mountPath: {{ .Values.mountPath }}/store
  {{- end }}
  {{- if .Values.access.tlsSecret }}
  - name: tls
    mountPath: {{ .Values.mountPath }}/tls
    readOnly: true
  {{- end }}
  {{- if .Values.access.clientCaSecret }}
  - name: client-ca
    mountPath: {{ .Values.mountPath }}/client-ca
    readOnly: true
  {{- end }}
ports:
  - name: grpc
    containerPort: {{ .Values.listen.grpcPort }}
  - name: health
    containerPort: {{ .Values.listen.healthPort }}
  - name: metrics
    containerPort: {{ .Values.listen.metricsPort }}
# A failed probe runs the preStop hook too. Their own short grace keeps a hung server from being
# given the whole time of a drain.
startupProbe:
  grpc: {port: {{ .Values.listen.healthPort }}, service: serving}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
  terminationGracePeriodSeconds: 15
# Slow to give up, since a restart loses the cache and a server whose device fails exits by itself.
livenessProbe:
  grpc: {port: {{ .Values.listen.healthPort }}, service: serving}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
  terminationGracePeriodSeconds: 15
readinessProbe:
  grpc: {port: {{ .Values.listen.healthPort }}, service: accepting}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 2
lifecycle:
  preStop:
    exec:
      {{- if (.Values.store).enabled }}
      command: [mla-client, save]
      {{- else }}
      command: [mla-client, drain, --wait]
      {{- end }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  requests:
    cpu: {{ .Values.cpus }}
    memory: {{ include "mla.memory" . }}Mi
  limits:
    memory: {{ include "mla.memory" . }}Mi
    {{- with include "mla.gpu" . }}
    {{ . }}: 1
    {{- end }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end -}}
