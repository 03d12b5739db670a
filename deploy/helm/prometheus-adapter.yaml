# Values for the prometheus-adapter chart. They serve the metric that mla-serve's autoscaling reads,
# from a recording rule that `monitoring.rules` installs.
rules:
  custom:
    - seriesQuery: instance:mla_cache_used:ratio
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        matches: ^.*$
        as: mla_cache_used_ratio
      metricsQuery: max by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
