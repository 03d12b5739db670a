# Each series keeps all of its server's labels, such as a pod's namespace. See docs/metrics.md.
groups:
  - name: mla-serve-recording
    rules:
      # The stages' histograms under one name, so that each statistic needs only one rule.
      - record: stage:mla_seconds_bucket:rate1m
        labels: {stage: call}
        expr: sum without (method) (rate(mla_call_duration_seconds_bucket{method=~"Decode|DecodeStream"}[1m]))
      - record: stage:mla_seconds_bucket:rate1m
        labels: {stage: queue}
        expr: sum without (method) (rate(mla_queue_wait_seconds_bucket{method=~"Decode|DecodeStream"}[1m]))
      - record: stage:mla_seconds_bucket:rate1m
        labels: {stage: kernel}
        expr: rate(mla_kernel_duration_seconds_bucket[1m])
      - record: stage:mla_seconds_bucket:rate1m
        expr: |
          sum without (direction) (
            label_replace(rate(mla_copy_duration_seconds_bucket[1m]), "stage", "copy_$1", "direction", "(.*)")
          )

      # `>= 0` drops the NaN of an idle server.
      - record: stage:mla_seconds:p50
        expr: histogram_quantile(0.5, stage:mla_seconds_bucket:rate1m) >= 0
      - record: stage:mla_seconds:p99
        expr: histogram_quantile(0.99, stage:mla_seconds_bucket:rate1m) >= 0

      # Means, unlike quantiles, add up.
      - record: stage:mla_seconds:mean
        labels: {stage: call}
        expr: |
          sum without (method) (rate(mla_call_duration_seconds_sum{method=~"Decode|DecodeStream"}[1m]))
          / (sum without (method) (rate(mla_call_duration_seconds_count{method=~"Decode|DecodeStream"}[1m])) > 0)
      - record: stage:mla_seconds:mean
        labels: {stage: queue}
        expr: |
          sum without (method) (rate(mla_queue_wait_seconds_sum{method=~"Decode|DecodeStream"}[1m]))
          / (sum without (method) (rate(mla_queue_wait_seconds_count{method=~"Decode|DecodeStream"}[1m])) > 0)
      - record: stage:mla_seconds:mean
        labels: {stage: kernel}
        expr: rate(mla_kernel_duration_seconds_sum[1m]) / (rate(mla_kernel_duration_seconds_count[1m]) > 0)
      - record: stage:mla_seconds:mean
        expr: |
          sum without (direction) (
            label_replace(
              rate(mla_copy_duration_seconds_sum[1m]) / (rate(mla_copy_duration_seconds_count[1m]) > 0),
              "stage", "copy_$1", "direction", "(.*)"
            )
          )

      - record: instance:mla_cache_read_bytes:rate1m
        expr: rate(mla_rows_read_total[1m]) * mla_row_bytes
      - record: instance:mla_device_busy:ratio
        expr: rate(mla_kernel_duration_seconds_sum[1m])
      - record: instance:mla_kernel_bandwidth:bytes_per_second
        expr: instance:mla_cache_read_bytes:rate1m / (instance:mla_device_busy:ratio > 0)

      - record: instance:mla_cache_used:ratio
        expr: mla_pages_used / (mla_pages_used + mla_pages_free)
      - record: status:mla_calls:rate1m
        expr: sum without (method) (rate(mla_calls_total[1m]))
