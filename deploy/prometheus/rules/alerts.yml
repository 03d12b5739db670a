# docs/metrics.md has a runbook entry for each.
groups:
  - name: mla-serve-alerts
    rules:
      - alert: MlaServerDown
        expr: up{job="mla-serve"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."
          runbook: docs/metrics.md#mlaserverdown

      - alert: MlaNoServers
        expr: absent(up{job="mla-serve"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus knows of no server.
          runbook: docs/metrics.md#mlanoservers

      - alert: MlaRestarted
        expr: changes(mla_start_time_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted, and has lost what it had not saved."
          runbook: docs/metrics.md#mlarestarted

      - alert: MlaSelfTestFailed
        expr: mla_kernel_fallback == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} failed its self-test and serves with slow kernels."
          runbook: docs/metrics.md#mlaselftestfailed

      # It looks back, because the server soon exits. A CPU's steps may rightly take seconds.
      - alert: MlaDeviceStuck
        expr: |
          max_over_time(mla_step_running_seconds[5m]) > 60
          or (
            max_over_time(mla_step_running_seconds[5m]) > 3
            unless on (job, instance) last_over_time(mla_backend_info{backend=~"cpu|gfx950-sim"}[5m])
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} spent {{ $value | humanizeDuration }} on one step."
          runbook: docs/metrics.md#mladevicestuck

      - alert: MlaDecodeSlow
        expr: stage:mla_seconds:p99{stage="call"} > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of a decode on {{ $labels.instance }} is {{ $value | humanizeDuration }}."
          runbook: docs/metrics.md#mladecodeslow

      - alert: MlaCallsFailing
        expr: |
          sum without (status) (status:mla_calls:rate1m{status=~"INTERNAL|UNAVAILABLE|DEADLINE_EXCEEDED"})
          / sum without (status) (status:mla_calls:rate1m) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls to {{ $labels.instance }} fail."
          runbook: docs/metrics.md#mlacallsfailing

      - alert: MlaCallsRefused
        expr: |
          sum without (status) (status:mla_calls:rate1m{status="RESOURCE_EXHAUSTED"})
          / sum without (status) (status:mla_calls:rate1m) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no room for {{ $value | humanizePercentage }} of its calls."
          runbook: docs/metrics.md#mlacallsrefused

      - alert: MlaConnectionsRefused
        expr: rate(mla_connections_refused_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing connections."
          runbook: docs/metrics.md#mlaconnectionsrefused

      - alert: MlaTokenRejected
        expr: status:mla_calls:rate1m{status="UNAUTHENTICATED"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps getting calls without a valid token."
          runbook: docs/metrics.md#mlatokenrejected

      - alert: MlaCacheNearlyFull
        expr: instance:mla_cache_used:ratio > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cache of {{ $labels.instance }} is {{ $value | humanizePercentage }} full."
          runbook: docs/metrics.md#mlacachenearlyfull

      - alert: MlaHostTierThrashing
        expr: rate(mla_host_tier_refusals_total[2m]) > 0 or rate(mla_host_tier_seconds_total[2m]) > 0.3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The sequences that are in use on {{ $labels.instance }} do not fit its device."
          runbook: docs/metrics.md#mlahosttierthrashing

      # Damage that a server finds as it starts is counted before its first scrape.
      - alert: MlaStoreFailing
        expr: mla_store_errors_total > 0 unless mla_store_errors_total == mla_store_errors_total offset 15m
        labels: {severity: warning}
        annotations:
          summary: "The store of {{ $labels.instance }} has had a {{ $labels.kind }} error."
          runbook: docs/metrics.md#mlastorefailing

      - alert: MlaDrainStalled
        expr: mla_accepting == 0
        for: 45m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has taken no new sequences for 45 minutes."
          runbook: docs/metrics.md#mladrainstalled
