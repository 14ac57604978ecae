# Scrapes one region. Put your own hosts in, and beside this file ca.pem and a viewer's token:
#     sandfleet token create --role viewer --name prometheus >token
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

# With honor_labels, a label `region` of your own does not replace sandfleet's.
scrape_configs:
  - job_name: sandfleet-server
    honor_labels: true
    scheme: https
    tls_config: {ca_file: ca.pem}
    authorization: {credentials_file: token}
    static_configs:
      - targets: [10.0.0.1:7420, 10.0.0.2:7420]
  - job_name: sandfleet-agent
    honor_labels: true
    static_configs:
      - targets: [10.0.0.11:7421]
  - job_name: sandfleet-executor
    honor_labels: true
    static_configs:
      - targets: [10.0.0.3:7423]
