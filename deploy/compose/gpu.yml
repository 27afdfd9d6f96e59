# A real checkpoint through TensorRT, with Grafana on http://127.0.0.1:3001. See docs/deployment.md.
# A project of its own, not a profile: the demo's robot would start with every profile, and share its network.
name: evenstep-gpu

services:
  server:
    extends: {file: services.yml, service: server}
    build: {target: gpu}
    command: [serve, --backend, tensorrt]
    environment:
      EVENSTEP_CHECKPOINT: ${EVENSTEP_CHECKPOINT:-nvidia/Cosmos3-Edge-Policy-DROID}
      EVENSTEP_REVISION:
      EVENSTEP_PRECISION:
      HF_TOKEN:
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    extends: {file: services.yml, service: prometheus}
    ports: ["127.0.0.1:9091:9090"]

  grafana:
    extends: {file: services.yml, service: grafana}
    ports: ["127.0.0.1:3001:3000"]
    depends_on:
      prometheus: {condition: service_healthy}

volumes:
  engines:
  huggingface:
  prometheus:
