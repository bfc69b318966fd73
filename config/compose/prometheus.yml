global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - ../prometheus/alerts.yml

scrape_configs:
  - job_name: hopwise
    authorization:
      credentials_file: /run/hopwise/admin-token
    static_configs:
      - targets: ["gateway:8701"]
