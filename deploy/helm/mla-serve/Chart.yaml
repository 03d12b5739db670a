apiVersion: v2
name: mla-serve
description: MLA decode attention over a paged KV cache, with one pod for each GPU
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"  # For gRPC probes.
