apiVersion: 1
providers:
  - name: evenstep
    type: file
    options:
      path: /etc/grafana/dashboards
