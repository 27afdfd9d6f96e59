groups:
  - name: evenstep
    rules:
      - alert: EvenstepNoReadyReplica
        expr: (sum(evenstep_ready) or vector(0)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica takes requests.
          runbook: docs/monitoring.md#evenstepnoreadyreplica

      # A policy is lost if its replica is unready, or its process has gone or restarted; an unload is neither. The
      # alert then holds itself, until the policy is served again or has not been seen for an hour.
      - alert: EvenstepPolicyLost
        expr: |
          max by (policy) (
            evenstep_policy_info and on (job, instance) evenstep_ready == 0
            or evenstep_policy_info offset 2m
              unless on (job, instance) process_start_time_seconds == process_start_time_seconds offset 2m
            or ALERTS{alertname="EvenstepPolicyLost"} and on (policy) max_over_time(evenstep_policy_info[1h])
          )
          unless on (policy) (evenstep_policy_info and on (job, instance) evenstep_ready == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica serves a policy that nobody unloaded.
          runbook: docs/monitoring.md#evensteppolicylost

      - alert: EvenstepReplicaDown
        expr: min by (instance) (up{job="evenstep"}) == 0 or min by (instance) (evenstep_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot be scraped, or is not ready.
          runbook: docs/monitoring.md#evenstepreplicadown

      # For each replica and policy, since the others' quick replies would hide a slow one. A chunk is 0 while loading.
      - alert: EvenstepSlowReplies
        expr: |
          histogram_quantile(0.99, sum by (instance, policy, le) (rate(evenstep_request_duration_seconds_bucket[5m])))
            > min by (instance, policy) (evenstep_chunk_duration_seconds > 0) / 2
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The p99 latency is over half a chunk's duration.
          runbook: docs/monitoring.md#evenstepslowreplies

      - alert: EvenstepDeadlineMisses
        expr: |
          sum by (policy) (rate(evenstep_requests_total{reason="BUDGET_EXPIRED"}[5m]))
            / sum by (policy) (rate(evenstep_requests_total{reason=~"OK|BUDGET_EXPIRED"}[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests run out of time.
          runbook: docs/monitoring.md#evenstepdeadlinemisses

      # What is refused before it reaches a policy has no policy label, and is held against all the replica's answers.
      - alert: EvenstepRequestsRefused
        expr: |
          sum by (instance, policy) (rate(evenstep_requests_total{
            policy!="", reason=~"INVALID_INPUT|POLICY_MISMATCH|NOT_A_POLICY|LIMIT_EXCEEDED"
          }[2m])) > sum by (instance, policy) (rate(evenstep_requests_total{reason="OK"}[2m]))
          or
          sum by (instance) (rate(evenstep_requests_total{
            policy="", reason=~"UNAUTHENTICATED|INVALID_INPUT|UNKNOWN_POLICY|NOT_A_POLICY"
          }[2m])) > sum by (instance) (rate(evenstep_requests_total{reason="OK"}[2m]))
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: More requests are refused than answered.
          runbook: docs/monitoring.md#evensteprequestsrefused

      - alert: EvenstepQueueFull
        expr: sum by (instance) (increase(evenstep_requests_total{reason="QUEUE_FULL"}[2m])) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being refused for lack of room.
          runbook: docs/monitoring.md#evenstepqueuefull

      - alert: EvenstepServerErrors
        expr: |
          sum by (instance, reason) (
            increase(evenstep_requests_total{reason=~"INTERNAL_ERROR|NON_FINITE_OUTPUT|DEVICE_LOST"}[10m])
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests failed through the server's fault.
          runbook: docs/monitoring.md#evenstepservererrors

      - alert: EvenstepActionLimitViolations
        expr: sum by (policy, kind) (increase(evenstep_action_limit_violations_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The policy asked for a motion beyond a limit.
          runbook: docs/monitoring.md#evenstepactionlimitviolations

      - alert: EvenstepRecompiled
        expr: sum by (instance) (evenstep_recompiles_total) > 0
        labels: {severity: warning}
        annotations:
          summary: A request had to wait for a shape that was not warm.
          runbook: docs/monitoring.md#evensteprecompiled

      # A rebuild at start-up can come before the first scrape, and `increase` then has no zero to rise from.
      - alert: EvenstepEngineRebuilt
        expr: |
          sum by (instance, reason) (
            increase(evenstep_engine_rebuilds_total[1h]) > 0
            or (evenstep_engine_rebuilds_total > 0 and on (job, instance) time() - process_start_time_seconds < 3600)
          )
        labels: {severity: info}
        annotations:
          summary: A stored engine was built again in the last hour.
          runbook: docs/monitoring.md#evenstepenginerebuilt

      # The total, not its rise: the slower backend serves until the replica restarts.
      - alert: EvenstepBackendFallback
        expr: sum by (instance, backend, reason) (evenstep_backend_fallbacks_total) > 0
        labels: {severity: warning}
        annotations:
          summary: A replica gave up on a backend, and runs on another.
          runbook: docs/monitoring.md#evenstepbackendfallback

      - alert: EvenstepParityFailed
        expr: max by (instance, policy, graph) (evenstep_parity_failed) > 0
        labels: {severity: critical}
        annotations:
          summary: A replica serves an engine that failed the parity gate.
          runbook: docs/monitoring.md#evenstepparityfailed

      - alert: EvenstepSwapFailed
        expr: sum by (instance) (increase(evenstep_swaps_total{result="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A new checkpoint was refused, and the old one still serves.
          runbook: docs/monitoring.md#evenstepswapfailed

      - alert: EvenstepRecordsDropped
        expr: sum by (instance, reason) (increase(evenstep_dropped_records_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The flight recorder is leaving requests out.
          runbook: docs/monitoring.md#evensteprecordsdropped
