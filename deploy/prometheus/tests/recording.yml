# For `promtool test rules`. Samples are 16 seconds apart and the values are powers of two, so that
# the results are exact. `* 1` drops the name.
rule_files: [../rules/recording.yml]
evaluation_interval: 16s

tests:
  - name: Quantiles by stage leave out writes and idle servers
    interval: 16s
    input_series:
      - {series: 'mla_call_duration_seconds_bucket{method="Decode", le="8"}', values: 0+16x8}
      - {series: 'mla_call_duration_seconds_bucket{method="Decode", le="+Inf"}', values: 0+16x8}
      - {series: 'mla_call_duration_seconds_bucket{method="WriteKv", le="8"}', values: 0x8}
      - {series: 'mla_call_duration_seconds_bucket{method="WriteKv", le="+Inf"}', values: 0+64x8}
      - {series: 'mla_queue_wait_seconds_bucket{method="DecodeStream", le="4"}', values: 0+16x8}
      - {series: 'mla_queue_wait_seconds_bucket{method="DecodeStream", le="+Inf"}', values: 0+16x8}
      - {series: 'mla_kernel_duration_seconds_bucket{le="2"}', values: 0+16x8}
      - {series: 'mla_kernel_duration_seconds_bucket{le="+Inf"}', values: 0+16x8}
      - {series: 'mla_copy_duration_seconds_bucket{direction="in", le="1"}', values: 0+16x8}
      - {series: 'mla_copy_duration_seconds_bucket{direction="in", le="+Inf"}', values: 0+16x8}
      - {series: 'mla_copy_duration_seconds_bucket{direction="out", le="0.5"}', values: 0+16x8}
      - {series: 'mla_copy_duration_seconds_bucket{direction="out", le="+Inf"}', values: 0+16x8}
      - {series: 'mla_kernel_duration_seconds_bucket{instance="idle", le="2"}', values: 5x8}
      - {series: 'mla_kernel_duration_seconds_bucket{instance="idle", le="+Inf"}', values: 5x8}
    promql_expr_test:
      - expr: stage:mla_seconds:p50 * 1
        eval_time: 128s
        exp_samples:
          - {labels: '{stage="call"}', value: 4}
          - {labels: '{stage="queue"}', value: 2}
          - {labels: '{stage="kernel"}', value: 1}
          - {labels: '{stage="copy_in"}', value: 0.5}
          - {labels: '{stage="copy_out"}', value: 0.25}
      - expr: stage:mla_seconds:p99{stage="copy_in"} * 1
        eval_time: 128s
        exp_samples:
          - {labels: '{stage="copy_in"}', value: 0.99}

  - name: Means by stage
    interval: 16s
    input_series:
      - {series: 'mla_call_duration_seconds_sum{method="Decode"}', values: 0+256x8}
      - {series: 'mla_call_duration_seconds_count{method="Decode"}', values: 0+16x8}
      - {series: 'mla_call_duration_seconds_sum{method="WriteKv"}', values: 0+4096x8}
      - {series: 'mla_call_duration_seconds_count{method="WriteKv"}', values: 0+16x8}
      - {series: 'mla_queue_wait_seconds_sum{method="Decode"}', values: 0+128x8}
      - {series: 'mla_queue_wait_seconds_count{method="Decode"}', values: 0+16x8}
      - {series: mla_kernel_duration_seconds_sum, values: 0+64x8}
      - {series: mla_kernel_duration_seconds_count, values: 0+16x8}
      - {series: 'mla_copy_duration_seconds_sum{direction="in"}', values: 0+32x8}
      - {series: 'mla_copy_duration_seconds_count{direction="in"}', values: 0+16x8}
      - {series: 'mla_copy_duration_seconds_sum{direction="out"}', values: 3x8}
      - {series: 'mla_copy_duration_seconds_count{direction="out"}', values: 3x8}
    promql_expr_test:
      - expr: stage:mla_seconds:mean * 1
        eval_time: 128s
        exp_samples:
          - {labels: '{stage="call"}', value: 16}
          - {labels: '{stage="queue"}', value: 8}
          - {labels: '{stage="kernel"}', value: 4}
          - {labels: '{stage="copy_in"}', value: 2}

  - name: 1,024 rows a second, by kernels that run a quarter of the time
    interval: 16s
    input_series:
      - {series: mla_rows_read_total, values: 0+16384x8}
      - {series: mla_row_bytes, values: 580x8}
      - {series: mla_kernel_duration_seconds_sum, values: 0+4x8}
    promql_expr_test:
      - expr: instance:mla_cache_read_bytes:rate1m * 1
        eval_time: 128s
        exp_samples: [{labels: "{}", value: 593920}]
      - expr: instance:mla_kernel_bandwidth:bytes_per_second * 1
        eval_time: 128s
        exp_samples: [{labels: "{}", value: 2375680}]
