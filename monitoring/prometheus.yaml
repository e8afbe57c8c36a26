# prometheus --config.file monitoring/prometheus.yaml
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: leadout
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:8000"]  # one address for each system: every Router reports the whole of it
