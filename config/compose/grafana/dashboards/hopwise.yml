apiVersion: 1
providers:
  - name: hopwise
    type: file
    options:
      path: /config/grafana/dashboards
