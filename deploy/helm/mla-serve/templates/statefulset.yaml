{{- $kept := include "mla.keptReplicas" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "mla.metadata" . | nindent 2 }}
  {{- if $kept }}
  annotations:
    mla-serve/keeps-replicas: "true"
  {{- end }}
spec:
  serviceName: {{ include "mla.name" . }}
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- else if $kept }}
  replicas: {{ $kept }}
  {{- end }}
  # The servers are independent, and one that drains must not keep others from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "mla.selector" . | nindent 6 }}
  template:
    metadata:
      # No chart version here: a change to the template restarts every pod.
      labels:
        {{- include "mla.selector" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: server
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # A Service named mla-... would otherwise set MLA_ variables, which are flags.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int .Values.drainSeconds }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key, $value := pick .Values "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" }}
      {{- if $value }}
      {{- toYaml (dict $key $value) | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- $tolerations := .Values.tolerations | default list }}
      {{- range list (include "mla.usualGpu" .) (include "mla.gpu" .) | compact | uniq }}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") }}
      {{- end }}
      tolerations:
        {{- toYaml $tolerations | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - {{ include "mla.serverContainer" . | indent 10 | trim }}
        {{- range .Values.sidecars }}
        {{- $sidecar := deepCopy . }}
        {{- range $key, $ours := include "mla.caller" $ | fromYaml }}
        {{- $_ := set $sidecar $key (concat $ours (get $sidecar $key | default list)) }}
        {{- end }}
        - {{ toYaml $sidecar | indent 10 | trim }}
        {{- end }}
      volumes:
        - name: socket
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        {{- $access := .Values.access }}
        {{- range $name, $secret := dict "tls" $access.tlsSecret "client-ca" $access.clientCaSecret "token" $access.tokenSecret }}
        {{- if $secret }}
        - name: {{ $name }}
          secret:
            secretName: {{ quote $secret }}
            defaultMode: 288  # 0440
        {{- end }}
        {{- end }}
  {{- if (.Values.store).enabled }}
  volumeClaimTemplates:
    - metadata:
        name: store
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.store.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ include "mla.mebibytes" .Values.store.size }}Mi
  {{- end }}
