global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # One job for each set of balancers that share a config: the alerts compare those of a job.
  - job_name: maglev
    static_configs:
      - targets: ["127.0.0.1:9900"]
