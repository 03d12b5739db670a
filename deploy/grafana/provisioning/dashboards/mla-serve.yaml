apiVersion: 1
providers:
  - name: mla-serve
    type: file
    options:
      path: /etc/grafana/dashboards
