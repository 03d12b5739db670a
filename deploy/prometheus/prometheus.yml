global:
  # A stuck GPU ends the server after 10 seconds, and a scrape must see it before then.
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - rules/*.yml

scrape_configs:
  - job_name: mla-serve  # The alerts know the job by this name.
    static_configs:
      - targets: ["mla-server:9464"]
