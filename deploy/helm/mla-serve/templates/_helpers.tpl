{{/* A StatefulSet's name must leave room in 63 characters for its revision's hash. */}}
{{- define "mla.name" -}}
{{- $name := ternary .Release.Name (printf "%s-mla-serve" .Release.Name) (contains "mla" .Release.Name) -}}
{{- if gt (len $name) 52 -}}
{{- fail (printf "the release's name makes %q, expected at most 52 characters" $name) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "mla.selector" -}}
app.kubernetes.io/name: mla-serve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{/* The labels come last, so that a template can add to them. */}}
{{- define "mla.metadata" -}}
name: {{ include "mla.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "mla.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "mla.image" -}}
{{- $suffix := get (dict "hip" "rocm" "cuda" "cuda" "cpu" "cpu") .Values.backend -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion $suffix) }}
{{- end -}}

{{/* The usual name of the backend's GPUs, as a resource and as their nodes' taint, or nothing. */}}
{{- define "mla.usualGpu" -}}
{{- get (dict "hip" "amd.com/gpu" "cuda" "nvidia.com/gpu") .Values.backend -}}
{{- end -}}

{{/* The resource that stands for one GPU, or nothing. */}}
{{- define "mla.gpu" -}}
{{- if and .Values.gpuResource (eq .Values.backend "cpu") -}}
  {{- fail (printf "gpuResource is %s, expected none with the cpu backend" .Values.gpuResource) -}}
{{- end -}}
{{- .Values.gpuResource | default (include "mla.usualGpu" .) -}}
{{- end -}}

{{/*
The cluster's own count of pods, for a release that was installed without autoscaling and has it now.
An upgrade that dropped `replicas` would reset it to 1, so such a release goes on stating it.
*/}}
{{- define "mla.keptReplicas" -}}
{{- if .Values.autoscaling.enabled -}}
  {{- with lookup "apps/v1" "StatefulSet" .Release.Namespace (include "mla.name" .) -}}
    {{- $autoscaler := lookup "autoscaling/v2" "HorizontalPodAutoscaler" .metadata.namespace .metadata.name -}}
    {{- if or (not $autoscaler) (dig "annotations" "mla-serve/keeps-replicas" "" .metadata) -}}
      {{- .spec.replicas -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "mla.socket" -}}
unix:{{ .Values.mountPath }}/mla.sock
{{- end -}}

{{- define "mla.mebibytes" -}}
{{- mul (regexFind "^[0-9]+" .) (ternary 1024 1 (hasSuffix "GiB" .)) -}}
{{- end -}}

{{/* In MiB: the bound of docs/server.md#memory for eight RPC threads, with 1152 for an idle server; or `memory` if that is no less. */}}
{{- define "mla.memory" -}}
{{- $server := .Values.server -}}
{{- $needed := add (div (mul 9 (include "mla.mebibytes" $server.queueBytes)) 8) (include "mla.mebibytes" $server.receiveBytes) 2304 1152 -}}
{{- if .Values.sharedMemory.enabled -}}
  {{- $needed = add $needed (include "mla.mebibytes" .Values.sharedMemory.bytes) -}}
{{- end -}}
{{- if and (eq .Values.backend "cpu") (eq $server.cacheBytes "auto") -}}
  {{- /* The cache takes half of the limit. */ -}}
  {{- $needed = mul 2 $needed -}}
{{- else if eq .Values.backend "cpu" -}}
  {{- $needed = add $needed (include "mla.mebibytes" $server.cacheBytes) -}}
{{- end -}}
{{- with $server.hostCacheBytes -}}
  {{- $needed = add $needed (include "mla.mebibytes" .) -}}
{{- end -}}
{{- /* HIP maps 173 MiB for each of its four hardware queues. A `memory` that has no room for them
still serves, since the server then lowers its bounds on calls. */ -}}
{{- $queues := ternary (mul 4 173) 0 (eq .Values.backend "hip") -}}
{{- $limit := include "mla.mebibytes" (.Values.memory | default (printf "%dMiB" (add $needed $queues))) | int64 -}}
{{- if lt $limit $needed -}}
  {{- fail (printf "memory is %s, expected at least the %dMiB that the server can use with these values" .Values.memory $needed) -}}
{{- end -}}
{{- $limit -}}
{{- end -}}
