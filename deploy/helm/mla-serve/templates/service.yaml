# Headless, because a sequence lives on one pod and its calls must go there.
apiVersion: v1
kind: Service
metadata:
  {{- include "mla.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A draining pod is not ready, yet still serves its sequences, so it must stay in DNS.
  publishNotReadyAddresses: true
  selector:
    {{- include "mla.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.listen.grpcPort }}
      targetPort: grpc
    - name: metrics
      port: {{ .Values.listen.metricsPort }}
      targetPort: metrics
