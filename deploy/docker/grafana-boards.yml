apiVersion: 1
providers:
  - name: maglev
    type: file
    options: { path: /etc/grafana/dashboards }
