# promtool test rules alerts.test.yml. Each series has a sample a minute, from the replicas a and b.
rule_files: [alerts.yml]

tests:
  - name: one ready replica is enough, and silence counts as none
    interval: 1m
    input_series:
      - {series: 'evenstep_ready{instance="a"}', values: 0x9 stale}
      - {series: 'evenstep_ready{instance="b"}', values: 1x4 0x4 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: EvenstepNoReadyReplica, exp_alerts: []}
      - eval_time: 8m
        alertname: EvenstepNoReadyReplica
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica takes requests.
              runbook: docs/monitoring.md#evenstepnoreadyreplica
      - eval_time: 20m
        alertname: EvenstepNoReadyReplica
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica takes requests.
              runbook: docs/monitoring.md#evenstepnoreadyreplica

  - name: a short start is quiet, but a long one or a dead replica is not
    interval: 1m
    input_series:
      - {series: 'up{instance="a", job="evenstep"}', values: 1x20}
      - {series: 'evenstep_ready{instance="a"}', values: 0x2 1x6 0x10}
      - {series: 'up{instance="b", job="evenstep"}', values: 1x9 0x10}
    alert_rule_test:
      - {eval_time: 2m, alertname: EvenstepReplicaDown, exp_alerts: []}
      - {eval_time: 9m, alertname: EvenstepReplicaDown, exp_alerts: []}
      - eval_time: 18m
        alertname: EvenstepReplicaDown
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A replica cannot be scraped, or is not ready.
              runbook: docs/monitoring.md#evenstepreplicadown
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: A replica cannot be scraped, or is not ready.
              runbook: docs/monitoring.md#evenstepreplicadown

  - name: a slow replica shows beside a busy quick one
    interval: 1m
    input_series:
      - {series: 'evenstep_chunk_duration_seconds{instance="a"}', values: 2.13x20}
      - {series: 'evenstep_chunk_duration_seconds{instance="b"}', values: 2.13x20}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", le="1.0"}', values: 0+9000x20}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", le="1.5"}', values: 0+9000x20}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", le="+Inf"}', values: 0+9000x20}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="b", le="1.0"}', values: 0+10x9 90x10}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="b", le="1.5"}', values: 0+10x20}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="b", le="+Inf"}', values: 0+10x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: EvenstepSlowReplies, exp_alerts: []}
      - eval_time: 18m
        alertname: EvenstepSlowReplies
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: The p99 latency is over half a chunk's duration.
              runbook: docs/monitoring.md#evenstepslowreplies

  - name: misses are a share of all replicas' requests
    interval: 1m
    input_series:
      - {series: 'evenstep_requests_total{instance="a", reason="OK"}', values: 0+990x20}
      - {series: 'evenstep_requests_total{instance="b", reason="OK"}', values: 0+10x20}
      - {series: 'evenstep_requests_total{instance="b", reason="BUDGET_EXPIRED"}', values: 0+5x9 95+50x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: EvenstepDeadlineMisses, exp_alerts: []}
      - eval_time: 18m
        alertname: EvenstepDeadlineMisses
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Over 1% of requests run out of time.
              runbook: docs/monitoring.md#evenstepdeadlinemisses

  - name: one burst is quiet, and steady refusals are not
    interval: 1m
    input_series:
      - {series: 'evenstep_requests_total{instance="a", reason="QUEUE_FULL"}', values: 0 0 50x7 60+10x10}
    alert_rule_test:
      - {eval_time: 3m, alertname: EvenstepQueueFull, exp_alerts: []}
      - {eval_time: 5m, alertname: EvenstepQueueFull, exp_alerts: []}
      - eval_time: 18m
        alertname: EvenstepQueueFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: Requests keep being refused for lack of room.
              runbook: docs/monitoring.md#evenstepqueuefull

  - name: one server fault counts, and no client's mistake does
    interval: 1m
    input_series:
      - {series: 'evenstep_requests_total{instance="a", reason="INVALID_INPUT"}', values: 0+10x30}
      - {series: 'evenstep_requests_total{instance="b", reason="NON_FINITE_OUTPUT"}', values: 0x4 1x25}
    alert_rule_test:
      - {eval_time: 4m, alertname: EvenstepServerErrors, exp_alerts: []}
      - eval_time: 6m
        alertname: EvenstepServerErrors
        exp_alerts:
          - exp_labels: {severity: critical, instance: b, reason: NON_FINITE_OUTPUT}
            exp_annotations:
              summary: Requests failed through the server's fault.
              runbook: docs/monitoring.md#evenstepservererrors
      - {eval_time: 20m, alertname: EvenstepServerErrors, exp_alerts: []}

  - name: violations on two replicas give one alert
    interval: 1m
    input_series:
      - {series: 'evenstep_action_limit_violations_total{instance="a", kind="jump"}', values: 0x4 1x25}
      - {series: 'evenstep_action_limit_violations_total{instance="b", kind="jump"}', values: 0x4 1x25}
    alert_rule_test:
      - {eval_time: 4m, alertname: EvenstepActionLimitViolations, exp_alerts: []}
      - eval_time: 6m
        alertname: EvenstepActionLimitViolations
        exp_alerts:
          - exp_labels: {severity: warning, kind: jump}
            exp_annotations:
              summary: The policy asked for a motion beyond a limit.
              runbook: docs/monitoring.md#evenstepactionlimitviolations
      - {eval_time: 20m, alertname: EvenstepActionLimitViolations, exp_alerts: []}

  - name: a recompile before the first scrape counts until the replica restarts
    interval: 1m
    input_series:
      - {series: 'evenstep_recompiles_total{instance="a", graph="denoise"}', values: 1x20 0x5}
      - {series: 'evenstep_recompiles_total{instance="b", graph="denoise"}', values: 0x25}
    alert_rule_test:
      - eval_time: 20m
        alertname: EvenstepRecompiled
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A request had to wait for a shape that was not warm.
              runbook: docs/monitoring.md#evensteprecompiled
      - {eval_time: 22m, alertname: EvenstepRecompiled, exp_alerts: []}

  - name: rebuilds count for an hour, before the first scrape (a) or in a later swap (b)
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{instance="a"}', values: 0x150}
      - {series: 'process_start_time_seconds{instance="b"}', values: 0x150}
      - {series: 'evenstep_engine_rebuilds_total{instance="a", graph="denoise", reason="device"}', values: 1x150}
      - {series: 'evenstep_engine_rebuilds_total{instance="b", graph="denoise", reason="weights"}', values: 0x79 1x70}
    alert_rule_test:
      - eval_time: 1m
        alertname: EvenstepEngineRebuilt
        exp_alerts:
          - exp_labels: {severity: info, instance: a, reason: device}
            exp_annotations:
              summary: A stored engine was built again in the last hour.
              runbook: docs/monitoring.md#evenstepenginerebuilt
      - {eval_time: 70m, alertname: EvenstepEngineRebuilt, exp_alerts: []}
      - eval_time: 85m
        alertname: EvenstepEngineRebuilt
        exp_alerts:
          - exp_labels: {severity: info, instance: b, reason: weights}
            exp_annotations:
              summary: A stored engine was built again in the last hour.
              runbook: docs/monitoring.md#evenstepenginerebuilt
      - {eval_time: 145m, alertname: EvenstepEngineRebuilt, exp_alerts: []}

  - name: a fallback before the first scrape counts until the replica restarts
    interval: 1m
    input_series:
      - {series: 'evenstep_backend_fallbacks_total{instance="a", backend="tensorrt", reason="parity"}', values: 1x20 0x5}
    alert_rule_test:
      - eval_time: 20m
        alertname: EvenstepBackendFallback
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, backend: tensorrt, reason: parity}
            exp_annotations:
              summary: A replica gave up on a backend, and runs on another.
              runbook: docs/monitoring.md#evenstepbackendfallback
      - {eval_time: 22m, alertname: EvenstepBackendFallback, exp_alerts: []}

  - name: an engine that failed the gate counts for as long as it serves
    interval: 1m
    input_series:
      - {series: 'evenstep_parity_failed{instance="a", graph="denoise"}', values: 1x20 0x5}
      - {series: 'evenstep_parity_failed{instance="a", graph="prefill"}', values: 0x26}
    alert_rule_test:
      - eval_time: 20m
        alertname: EvenstepParityFailed
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, graph: denoise}
            exp_annotations:
              summary: A replica serves an engine that failed the parity gate.
              runbook: docs/monitoring.md#evenstepparityfailed
      - {eval_time: 22m, alertname: EvenstepParityFailed, exp_alerts: []}

  - name: only a failed swap counts
    interval: 1m
    input_series:
      - {series: 'evenstep_swaps_total{instance="a", result="ok"}', values: 0 1x29}
      - {series: 'evenstep_swaps_total{instance="b", result="failed"}', values: 0x4 1x25}
    alert_rule_test:
      - {eval_time: 4m, alertname: EvenstepSwapFailed, exp_alerts: []}
      - eval_time: 6m
        alertname: EvenstepSwapFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations:
              summary: A new checkpoint was refused, and the old one still serves.
              runbook: docs/monitoring.md#evenstepswapfailed
      - {eval_time: 20m, alertname: EvenstepSwapFailed, exp_alerts: []}

  - name: dropped records count while they are recent
    interval: 1m
    input_series:
      - {series: 'evenstep_dropped_records_total{instance="a", reason="disk_full"}', values: 0x4 7x25}
    alert_rule_test:
      - {eval_time: 4m, alertname: EvenstepRecordsDropped, exp_alerts: []}
      - eval_time: 6m
        alertname: EvenstepRecordsDropped
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, reason: disk_full}
            exp_annotations:
              summary: The flight recorder is leaving requests out.
              runbook: docs/monitoring.md#evensteprecordsdropped
      - {eval_time: 20m, alertname: EvenstepRecordsDropped, exp_alerts: []}

  - name: a replica dies (b), and only the policy that no other serves is lost, for an hour
    interval: 1m
    input_series:
      - {series: 'evenstep_ready{instance="a"}', values: 1x80}
      - {series: 'process_start_time_seconds{instance="a"}', values: 7x80}
      - {series: 'evenstep_policy_info{instance="a", policy="arm"}', values: 1x80}
      - {series: 'evenstep_ready{instance="b"}', values: 1x5 stale}
      - {series: 'process_start_time_seconds{instance="b"}', values: 7x5 stale}
      - {series: 'evenstep_policy_info{instance="b", policy="arm"}', values: 1x5 stale}
      - {series: 'evenstep_policy_info{instance="b", policy="hand"}', values: 1x5 stale}
    alert_rule_test:
      - {eval_time: 5m, alertname: EvenstepPolicyLost, exp_alerts: []}
      - eval_time: 8m
        alertname: EvenstepPolicyLost
        exp_alerts:
          - exp_labels: {severity: critical, policy: hand}
            exp_annotations:
              summary: No replica serves a policy that nobody unloaded.
              runbook: docs/monitoring.md#evensteppolicylost
      - eval_time: 50m
        alertname: EvenstepPolicyLost
        exp_alerts:
          - exp_labels: {severity: critical, policy: hand}
            exp_annotations:
              summary: No replica serves a policy that nobody unloaded.
              runbook: docs/monitoring.md#evensteppolicylost
      - {eval_time: 70m, alertname: EvenstepPolicyLost, exp_alerts: []}

  - name: an unload (old) and a swap (arm) are quiet, and a restart loses a policy (hand) until it is loaded again
    interval: 1m
    input_series:
      - {series: 'evenstep_ready{instance="a"}', values: 1x30}
      - {series: 'process_start_time_seconds{instance="a"}', values: 7x10 650x19}
      - {series: 'evenstep_policy_info{instance="a", policy="old"}', values: 1x3 stale}
      - {series: 'evenstep_policy_info{instance="a", policy="arm", policy_id="1"}', values: 1x3 stale}
      - {series: 'evenstep_policy_info{instance="a", policy="arm", policy_id="2"}', values: _x4 1x26}
      - {series: 'evenstep_policy_info{instance="a", policy="hand"}', values: 1x10 stale _x8 1x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: EvenstepPolicyLost, exp_alerts: []}
      - {eval_time: 9m, alertname: EvenstepPolicyLost, exp_alerts: []}
      - eval_time: 18m
        alertname: EvenstepPolicyLost
        exp_alerts:
          - exp_labels: {severity: critical, policy: hand}
            exp_annotations:
              summary: No replica serves a policy that nobody unloaded.
              runbook: docs/monitoring.md#evensteppolicylost
      - {eval_time: 22m, alertname: EvenstepPolicyLost, exp_alerts: []}

  - name: one policy's robots are pinned to old weights, beside a busy one with a few bad inputs
    interval: 1m
    input_series:
      - {series: 'evenstep_requests_total{instance="a", policy="arm", reason="OK"}', values: 0+900x20}
      - {series: 'evenstep_requests_total{instance="a", policy="arm", reason="INVALID_INPUT"}', values: 0+50x20}
      - {series: 'evenstep_requests_total{instance="a", reason="UNAUTHENTICATED"}', values: 0+20x20}
      - {series: 'evenstep_requests_total{instance="a", policy="hand", reason="OK"}', values: 0+30x9 270x10}
      - {series: 'evenstep_requests_total{instance="a", policy="hand", reason="POLICY_MISMATCH"}', values: 0x9 30+30x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: EvenstepRequestsRefused, exp_alerts: []}
      - eval_time: 16m
        alertname: EvenstepRequestsRefused
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, policy: hand}
            exp_annotations:
              summary: More requests are refused than answered.
              runbook: docs/monitoring.md#evensteprequestsrefused

  - name: a wrong token locks every robot out (a), and one stray call to an idle replica is quiet (b)
    interval: 1m
    input_series:
      - {series: 'evenstep_requests_total{instance="a", policy="arm", reason="OK"}', values: 0+30x9 270x10}
      - {series: 'evenstep_requests_total{instance="a", reason="UNAUTHENTICATED"}', values: 0x9 30+30x10}
      - {series: 'evenstep_requests_total{instance="b", policy="arm", reason="OK"}', values: 0x20}
      - {series: 'evenstep_requests_total{instance="b", reason="UNAUTHENTICATED"}', values: 0 0 1x18}
    alert_rule_test:
      - {eval_time: 3m, alertname: EvenstepRequestsRefused, exp_alerts: []}
      - {eval_time: 5m, alertname: EvenstepRequestsRefused, exp_alerts: []}
      - eval_time: 16m
        alertname: EvenstepRequestsRefused
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: More requests are refused than answered.
              runbook: docs/monitoring.md#evensteprequestsrefused

  - name: each policy is held against its own chunk
    interval: 1m
    input_series:
      - {series: 'evenstep_chunk_duration_seconds{instance="a", policy="arm"}', values: 2.13x9}
      - {series: 'evenstep_chunk_duration_seconds{instance="a", policy="hand"}', values: 0.5x9}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", policy="arm", le="0.3"}', values: 0x9}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", policy="arm", le="0.5"}', values: 0+10x9}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", policy="arm", le="+Inf"}', values: 0+10x9}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", policy="hand", le="0.3"}', values: 0x9}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", policy="hand", le="0.5"}', values: 0+10x9}
      - {series: 'evenstep_request_duration_seconds_bucket{instance="a", policy="hand", le="+Inf"}', values: 0+10x9}
    alert_rule_test:
      - eval_time: 8m
        alertname: EvenstepSlowReplies
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, policy: hand}
            exp_annotations:
              summary: The p99 latency is over half a chunk's duration.
              runbook: docs/monitoring.md#evenstepslowreplies
