# The demo policy, a simulated robot, Prometheus, and Grafana on http://127.0.0.1:3000. See docs/deployment.md.
name: evenstep-demo

services:
  server:
    extends: {file: deploy/compose/services.yml, service: server}
    build: {target: cpu}
    command: [serve, --checkpoint, demo]
    # Not the usual 50051 and 8000: a real robot that looks for its server there must not find the toy policy.
    ports: ["127.0.0.1:50052:50051", "127.0.0.1:8001:8000"]

  robot:
    extends: {file: deploy/compose/services.yml, service: evenstep}
    build: {target: cpu}
    command: [demo, --server, "server:50051", --realtime, --forever, --no-pictures]
    depends_on:
      server: {condition: service_healthy}
    healthcheck: {disable: true} # the image's check is for a server

  prometheus:
    extends: {file: deploy/compose/services.yml, service: prometheus}
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    extends: {file: deploy/compose/services.yml, service: grafana}
    ports: ["127.0.0.1:3000:3000"]
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  engines:
  huggingface:
  prometheus:
