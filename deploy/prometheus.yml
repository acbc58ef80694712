scrape_configs:
  - job_name: orch
    scrape_interval: 15s
    authorization:
      credentials_file: /etc/prometheus/orch-read-token  # the output of `orch token --read`
    static_configs:
      - targets: ["127.0.0.1:8470"]
