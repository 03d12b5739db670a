# For `promtool test rules`. Each case has a server that must fire and one that must not.
rule_files: [../rules/recording.yml, ../rules/alerts.yml]
group_eval_order: [mla-serve-recording, mla-serve-alerts]
evaluation_interval: 15s

tests:
  - name: A server that stays down, and one that comes back
    interval: 15s
    input_series:
      - series: 'up{job="mla-serve", instance="bad"}'
        values: 0x40
      - series: 'up{job="mla-serve", instance="good"}'
        values: 0x8 1x32
    alert_rule_test:
      - {alertname: MlaServerDown, eval_time: 2m, exp_alerts: []}
      - alertname: MlaServerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, severity: critical}
            exp_annotations:
              summary: bad does not answer scrapes.
              runbook: docs/metrics.md#mlaserverdown

  - name: The last target goes away
    interval: 15s
    input_series:
      - series: 'up{job="mla-serve", instance="gone"}'
        values: 1x24 stale
    alert_rule_test:
      - {alertname: MlaNoServers, eval_time: 10m, exp_alerts: []}
      - alertname: MlaNoServers
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: mla-serve, severity: critical}
            exp_annotations:
              summary: Prometheus knows of no server.
              runbook: docs/metrics.md#mlanoservers

  - name: A restart, with a gap in the scrapes
    interval: 15s
    input_series:
      - series: 'mla_start_time_seconds{job="mla-serve", instance="bad"}'
        values: 100x8 stale _x8 400x80
      - series: 'mla_start_time_seconds{job="mla-serve", instance="good"}'
        values: 100x100
    alert_rule_test:
      - {alertname: MlaRestarted, eval_time: 2m, exp_alerts: []}
      - alertname: MlaRestarted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, severity: warning}
            exp_annotations:
              summary: bad restarted, and has lost what it had not saved.
              runbook: docs/metrics.md#mlarestarted
      - {alertname: MlaRestarted, eval_time: 20m, exp_alerts: []}

  - name: A fallback
    interval: 15s
    input_series:
      - series: 'mla_kernel_fallback{job="mla-serve", instance="bad"}'
        values: 1x4
      - series: 'mla_kernel_fallback{job="mla-serve", instance="good"}'
        values: 0x4
    alert_rule_test:
      - alertname: MlaSelfTestFailed
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, severity: critical}
            exp_annotations:
              summary: bad failed its self-test and serves with slow kernels.
              runbook: docs/metrics.md#mlaselftestfailed

  - name: A GPU that sticks and exits, a slow CPU and a stuck one
    interval: 15s
    input_series:
      - series: 'mla_step_running_seconds{job="mla-serve", instance="gpu"}'
        values: 0x4 8 stale
      - series: 'mla_backend_info{job="mla-serve", instance="gpu", backend="hip"}'
        values: 1x5 stale
      - series: 'mla_step_running_seconds{job="mla-serve", instance="busy-gpu"}'
        values: 0.01x40
      - series: 'mla_backend_info{job="mla-serve", instance="busy-gpu", backend="hip"}'
        values: 1x40
      - series: 'mla_step_running_seconds{job="mla-serve", instance="slow-cpu"}'
        values: 0x4 20 stale
      - series: 'mla_backend_info{job="mla-serve", instance="slow-cpu", backend="cpu"}'
        values: 1x5 stale
      - series: 'mla_step_running_seconds{job="mla-serve", instance="stuck-cpu"}'
        values: 0x4 15+15x5 stale
      - series: 'mla_backend_info{job="mla-serve", instance="stuck-cpu", backend="cpu"}'
        values: 1x10 stale
    alert_rule_test:
      - {alertname: MlaDeviceStuck, eval_time: 1m, exp_alerts: []}
      - alertname: MlaDeviceStuck
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: gpu, severity: critical}
            exp_annotations:
              summary: gpu spent 8s on one step.
              runbook: docs/metrics.md#mladevicestuck
          - exp_labels: {job: mla-serve, instance: stuck-cpu, severity: critical}
            exp_annotations:
              summary: stuck-cpu spent 1m 30s on one step.
              runbook: docs/metrics.md#mladevicestuck
      - {alertname: MlaDeviceStuck, eval_time: 9m, exp_alerts: []}

  - name: Slow decodes, but not slow writes
    interval: 15s
    input_series:
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="bad", method="DecodeStream", le="0.05"}'
        values: 0+980x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="bad", method="DecodeStream", le="0.1"}'
        values: 0+1000x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="bad", method="DecodeStream", le="+Inf"}'
        values: 0+1000x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="good", method="Decode", le="0.05"}'
        values: 0+1000x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="good", method="Decode", le="0.1"}'
        values: 0+1000x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="good", method="Decode", le="+Inf"}'
        values: 0+1000x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="good", method="WriteKv", le="0.05"}'
        values: 0x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="good", method="WriteKv", le="0.1"}'
        values: 0+1000x60
      - series: 'mla_call_duration_seconds_bucket{job="mla-serve", instance="good", method="WriteKv", le="+Inf"}'
        values: 0+1000x60
    alert_rule_test:
      - {alertname: MlaDecodeSlow, eval_time: 9m, exp_alerts: []}
      - alertname: MlaDecodeSlow
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, stage: call, severity: warning}
            exp_annotations:
              summary: The p99 of a decode on bad is 75ms.
              runbook: docs/metrics.md#mladecodeslow

  - name: Failures, refusals and callers' own mistakes
    interval: 15s
    input_series:
      - series: 'mla_calls_total{job="mla-serve", instance="failing", method="Decode", status="OK"}'
        values: 0+960x40
      - series: 'mla_calls_total{job="mla-serve", instance="failing", method="Decode", status="DEADLINE_EXCEEDED"}'
        values: 0+20x40
      - series: 'mla_calls_total{job="mla-serve", instance="failing", method="Decode", status="INTERNAL"}'
        values: 0+10x40
      - series: 'mla_calls_total{job="mla-serve", instance="failing", method="Decode", status="UNAVAILABLE"}'
        values: 0+10x40
      - series: 'mla_calls_total{job="mla-serve", instance="full", method="Decode", status="OK"}'
        values: 0+900x40
      - series: 'mla_calls_total{job="mla-serve", instance="full", method="Decode", status="RESOURCE_EXHAUSTED"}'
        values: 0+100x40
      - series: 'mla_calls_total{job="mla-serve", instance="good", method="Decode", status="OK"}'
        values: 0+500x40
      - series: 'mla_calls_total{job="mla-serve", instance="good", method="Decode", status="NOT_FOUND"}'
        values: 0+455x40
      - series: 'mla_calls_total{job="mla-serve", instance="good", method="Decode", status="DEADLINE_EXCEEDED"}'
        values: 0+5x40
      - series: 'mla_calls_total{job="mla-serve", instance="good", method="Decode", status="RESOURCE_EXHAUSTED"}'
        values: 0+40x40
      - series: 'mla_calls_total{job="mla-serve", instance="idle", method="Decode", status="INTERNAL"}'
        values: 7x40
    alert_rule_test:
      - {alertname: MlaCallsFailing, eval_time: 4m, exp_alerts: []}
      - alertname: MlaCallsFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: failing, severity: critical}
            exp_annotations:
              summary: 4% of the calls to failing fail.
              runbook: docs/metrics.md#mlacallsfailing
      - {alertname: MlaCallsRefused, eval_time: 4m, exp_alerts: []}
      - alertname: MlaCallsRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: full, severity: warning}
            exp_annotations:
              summary: full has no room for 10% of its calls.
              runbook: docs/metrics.md#mlacallsrefused

  - name: Connections refused for long, and once
    interval: 15s
    input_series:
      - series: 'mla_connections_refused_total{job="mla-serve", instance="bad"}'
        values: 0+1x40
      - series: 'mla_connections_refused_total{job="mla-serve", instance="good"}'
        values: 0 9x40
    alert_rule_test:
      - {alertname: MlaConnectionsRefused, eval_time: 1m, exp_alerts: []}
      - alertname: MlaConnectionsRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, severity: warning}
            exp_annotations:
              summary: bad keeps refusing connections.
              runbook: docs/metrics.md#mlaconnectionsrefused

  - name: A wrong token for long, and once
    interval: 15s
    input_series:
      - series: 'mla_calls_total{job="mla-serve", instance="bad", method="Decode", status="UNAUTHENTICATED"}'
        values: 0+1x40
      - series: 'mla_calls_total{job="mla-serve", instance="good", method="Decode", status="UNAUTHENTICATED"}'
        values: 0 9x40
      - series: 'mla_calls_total{job="mla-serve", instance="good", method="Decode", status="OK"}'
        values: 0+9x40
    alert_rule_test:
      - {alertname: MlaTokenRejected, eval_time: 30s, exp_alerts: []}
      - alertname: MlaTokenRejected
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, status: UNAUTHENTICATED, severity: warning}
            exp_annotations:
              summary: bad keeps getting calls without a valid token.
              runbook: docs/metrics.md#mlatokenrejected

  - name: Caches at 95% and 85%
    interval: 15s
    input_series:
      - series: 'mla_pages_used{job="mla-serve", instance="bad"}'
        values: 95x40
      - series: 'mla_pages_free{job="mla-serve", instance="bad"}'
        values: 5x40
      - series: 'mla_pages_used{job="mla-serve", instance="good"}'
        values: 85x40
      - series: 'mla_pages_free{job="mla-serve", instance="good"}'
        values: 15x40
    alert_rule_test:
      - {alertname: MlaCacheNearlyFull, eval_time: 4m, exp_alerts: []}
      - alertname: MlaCacheNearlyFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, severity: warning}
            exp_annotations:
              summary: The cache of bad is 95% full.
              runbook: docs/metrics.md#mlacachenearlyfull

  - name: Pages that cannot come back, that move half of the time, and that move now and then
    interval: 15s
    input_series:
      - series: 'mla_host_tier_refusals_total{job="mla-serve", instance="full"}'
        values: 0+1x40
      - series: 'mla_host_tier_seconds_total{job="mla-serve", instance="busy"}'
        values: 0+8x40
      - series: 'mla_host_tier_seconds_total{job="mla-serve", instance="good"}'
        values: 0+1x40
    alert_rule_test:
      - {alertname: MlaHostTierThrashing, eval_time: 4m, exp_alerts: []}
      - alertname: MlaHostTierThrashing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: full, severity: warning}
            exp_annotations:
              summary: The sequences that are in use on full do not fit its device.
              runbook: docs/metrics.md#mlahosttierthrashing
          - exp_labels: {job: mla-serve, instance: busy, severity: warning}
            exp_annotations:
              summary: The sequences that are in use on busy do not fit its device.
              runbook: docs/metrics.md#mlahosttierthrashing

  - name: A store that is damaged at the start, and one that is sound
    interval: 15s
    input_series:
      - series: 'mla_store_errors_total{job="mla-serve", instance="bad", kind="damage"}'
        values: 1x80
      - series: 'mla_store_errors_total{job="mla-serve", instance="good", kind="damage"}'
        values: 0x80
    alert_rule_test:
      - alertname: MlaStoreFailing
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, kind: damage, severity: warning}
            exp_annotations:
              summary: The store of bad has had a damage error.
              runbook: docs/metrics.md#mlastorefailing
      - {alertname: MlaStoreFailing, eval_time: 16m, exp_alerts: []}

  - name: A drain that goes on, and one that is called off
    interval: 15s
    input_series:
      - series: 'mla_accepting{job="mla-serve", instance="bad"}'
        values: 0x200
      - series: 'mla_accepting{job="mla-serve", instance="good"}'
        values: 0x100 1x100
    alert_rule_test:
      - {alertname: MlaDrainStalled, eval_time: 44m, exp_alerts: []}
      - alertname: MlaDrainStalled
        eval_time: 46m
        exp_alerts:
          - exp_labels: {job: mla-serve, instance: bad, severity: warning}
            exp_annotations:
              summary: bad has taken no new sequences for 45 minutes.
              runbook: docs/metrics.md#mladrainstalled
