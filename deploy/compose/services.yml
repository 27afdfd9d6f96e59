# What the demo (docker-compose.yml) and the GPU variant (deploy/compose/gpu.yml) share. Each publishes its own ports.
x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, unlike the default

services:
  evenstep:
    <<: *service
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    init: true
    environment:
      EVENSTEP_TOKEN: # passed on only where it is set; an empty one stops the server

  server:
    extends: evenstep
    environment:
      EVENSTEP_LOG_FORMAT: json
      EVENSTEP_LOG_LEVEL: ${EVENSTEP_LOG_LEVEL:-debug} # a line for every request, with the id in its reply
    volumes:
      - engines:/cache/engines
      - huggingface:/cache/huggingface
    stop_grace_period: 20s # requests in flight get 10

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    user: nobody
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      start_period: 1m

  grafana:
    <<: *service
    image: grafana/grafana:12.1.1
    user: "472"
    environment:
      # Whoever reaches the port may look, and nobody can log in, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/evenstep.json
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 1m
