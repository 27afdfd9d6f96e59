# For `serve deploy`, or as `serveConfigV2` of a KubeRay RayService. docs/deployment.md says what each node needs.
proxy_location: EveryNode

http_options: # OpenPI's websocket, /healthz and /metrics-targets
  host: 0.0.0.0
  port: 8000

grpc_options: # always on every interface
  port: 50051
  grpc_servicer_functions:
    - evenstep_service.cluster.proxy.add_services

logging_config:
  enable_access_log: false

applications:
  # Keep it the only application, or gRPC clients must send `application: evenstep` as metadata.
  - name: evenstep
    route_prefix: /
    import_path: evenstep_service.cluster.config:build
    args:
      # Those of `evenstep serve`. Add --revision with a commit, so that a later replica loads the same weights.
      flags: >-
        --checkpoint nvidia/Cosmos3-Edge-Policy-DROID
        --replicas 2 --max-replicas 4
      # A replica refuses to start on a node without EVENSTEP_TOKEN in its environment.
      require_token: true
    deployments:
      - name: policy
        ray_actor_options:
          num_cpus: 1
          num_gpus: 1
