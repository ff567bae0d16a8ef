# For `promtool test rules`. Each alert fires for its cause, and is silent before its time and for healthy neighbours.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: the routers and the operator go away
    interval: 1m
    input_series:
      - {series: 'cairn_redis_up{pod="a"}', values: 1+0x20 stale}
      - {series: 'cairn_redis_up{pod="b"}', values: 1 stale}
      - {series: cairn_operator_catalog_published, values: 1+0x20 stale}
    alert_rule_test:
      - {eval_time: 24m, alertname: CairnRoutersDown}
      - {eval_time: 27m, alertname: CairnOperatorDown}
      - {eval_time: 20m, alertname: CairnRedisDown}
      - eval_time: 27m
        alertname: CairnRoutersDown
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No router reports metrics.
              description: The endpoint is down, or Prometheus cannot reach port 9090 of the routers.
      - eval_time: 32m
        alertname: CairnOperatorDown
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No leading operator reports metrics.
              description: While it is down, routers learn of no new worker and no revoked key.

  - name: first one router loses Redis, and later the operator
    interval: 1m
    input_series:
      - {series: 'cairn_redis_up{pod="a"}', values: 1+0x40}
      - {series: 'cairn_redis_up{pod="b"}', values: 0+0x10 1+0x30}
      - {series: 'cairn_operator_catalog_published{pod="c"}', values: 1+0x20 0+0x20}
    alert_rule_test:
      - eval_time: 6m
        alertname: CairnRedisDown
        exp_alerts: &redis
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A router or the operator cannot reach Redis.
              description: Each router counts quotas for itself, no reasoning is restored, and no rollout goes on.
      - {eval_time: 15m, alertname: CairnRedisDown}
      - {eval_time: 30m, alertname: CairnRedisDown, exp_alerts: *redis}

  - name: a model loses its last decode worker, another loses one of two, and a third is loading
    interval: 1m
    input_series:
      - {series: 'cairn_worker_ready{model="down", role="decode", worker="a"}', values: 1+0x5 0+0x10}
      - {series: 'cairn_worker_ready{model="down", role="prefill", worker="b"}', values: 1+0x15}
      - {series: 'cairn_worker_ready{model="up", role="decode", worker="c"}', values: 1+0x5 0+0x10}
      - {series: 'cairn_worker_ready{model="up", role="decode", worker="d"}', values: 1+0x15}
      - {series: 'cairn_worker_ready{model="loading", role="decode", worker="e"}', values: 0+0x15}
    alert_rule_test:
      - {eval_time: 7m, alertname: CairnModelDown}
      - eval_time: 9m
        alertname: CairnModelDown
        exp_alerts:
          - exp_labels: {severity: critical, model: down}
            exp_annotations:
              summary: No decode worker of down answers.
              description: The status of its ModelDeployment has the cause.

  - name: a model's last pod is gone while clients ask for it, and another model is deleted
    interval: 1m
    input_series:
      - {series: 'cairn_worker_ready{model="down", role="decode", worker="a"}', values: 1+0x5 stale}
      - {series: 'cairn_requests_total{model="down", team="a", status="503"}', values: 0+0x4 0+3x10}
      - {series: 'cairn_worker_ready{model="deleted", role="decode", worker="b"}', values: 1+0x5 stale}
      - {series: 'cairn_requests_total{model="deleted", team="a", status="503"}', values: 0+0x15}
      - {series: 'cairn_worker_ready{model="up", role="decode", worker="c"}', values: 1+0x15}
      - {series: 'cairn_requests_total{model="up", team="a", status="503"}', values: 0+3x15}
    alert_rule_test:
      - {eval_time: 7m, alertname: CairnModelDown}
      - eval_time: 9m
        alertname: CairnModelDown
        exp_alerts:
          - exp_labels: {severity: critical, model: down}
            exp_annotations:
              summary: No decode worker of down answers.
              description: The status of its ModelDeployment has the cause.

  - name: a flood of refusals does not hide failures, and clients' own errors are none
    interval: 1m
    input_series:
      - {series: 'cairn_requests_total{model="m", team="a", status="200"}', values: 0+90x20}
      - {series: 'cairn_requests_total{model="m", team="a", status="503"}', values: 0+10x20}
      - {series: 'cairn_requests_total{model="m", team="a", status="429"}', values: 0+900x20}
      - {series: 'cairn_refusals_total{model="m", team="a", limit="requestsPerMinute"}', values: 0+890x20}
      - {series: 'cairn_refusals_total{model="m", team="a", limit="queue"}', values: 0+10x20}
      - {series: 'cairn_requests_total{model="n", team="b", status="400"}', values: 0+50x20}
      - {series: 'cairn_requests_total{model="n", team="b", status="503"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: CairnRequestsFailing}
      - {eval_time: 14m, alertname: CairnTeamRefused}
      - eval_time: 20m
        alertname: CairnRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: m}
            exp_annotations:
              summary: 10% of the requests for m fail.
              description: The routers' logs have the cause of each, under its request id.
      - eval_time: 20m
        alertname: CairnTeamRefused
        exp_alerts:
          - exp_labels: {severity: info, team: a, limit: requestsPerMinute}
            exp_annotations:
              summary: The limit requestsPerMinute refuses 89% of the requests of a.
              description: Raise the limit in the Team. If it is the queue, add decode replicas.

  - name: a tenth of one model's requests wait long, and a hundredth of another's
    interval: 1m
    input_series:
      - {series: 'cairn_queue_seconds_bucket{model="m", le="10.0"}', values: 0+90x20}
      - {series: 'cairn_queue_seconds_bucket{model="m", le="25.0"}', values: 0+100x20}
      - {series: 'cairn_queue_seconds_bucket{model="m", le="+Inf"}', values: 0+100x20}
      - {series: 'cairn_queue_seconds_bucket{model="n", le="10.0"}', values: 0+99x20}
      - {series: 'cairn_queue_seconds_bucket{model="n", le="25.0"}', values: 0+100x20}
      - {series: 'cairn_queue_seconds_bucket{model="n", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {eval_time: 9m, alertname: CairnQueueLong}
      - eval_time: 12m
        alertname: CairnQueueLong
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: One request in twenty waits more than 10 s for a worker of m.
              description: Add decode replicas, or lower the concurrentRequests of the busiest team.

  - name: first turns do not hide misses, and a model at the floor or nearly idle is left alone
    interval: 1m
    input_series:
      - {series: 'cairn_waited_tokens_total{model="m", turn="first"}', values: 0+900000x70}
      - {series: 'cairn_floor_tokens_total{model="m", turn="first"}', values: 0+900000x70}
      - {series: 'cairn_waited_tokens_total{model="m", turn="user"}', values: 0+30000x70}
      - {series: 'cairn_floor_tokens_total{model="m", turn="user"}', values: 0+6000x70}
      - {series: 'cairn_waited_tokens_total{model="good", turn="tool"}', values: 0+31000x70}
      - {series: 'cairn_floor_tokens_total{model="good", turn="tool"}', values: 0+30000x70}
      - {series: 'cairn_waited_tokens_total{model="idle", turn="user"}', values: 0+100x70}
      - {series: 'cairn_floor_tokens_total{model="idle", turn="user"}', values: 0+1x70}
      - {series: 'cairn_cache_causes_total{model="m", cause="first-turn"}', values: 0+900x70}
      - {series: 'cairn_cache_causes_total{model="m", cause="hit"}', values: 0+80x70}
      - {series: 'cairn_cache_causes_total{model="m", cause="evicted"}', values: 0+20x70}
      - {series: 'cairn_cache_causes_total{model="good", cause="hit"}', values: 0+99x70}
      - {series: 'cairn_cache_causes_total{model="good", cause="evicted"}', values: 0+1x70}
    alert_rule_test:
      - {eval_time: 29m, alertname: CairnWaitingForSeenTokens}
      - {eval_time: 29m, alertname: CairnCheckpointsEvicted}
      - eval_time: 65m
        alertname: CairnWaitingForSeenTokens
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Turns on m wait for 5.0 times the tokens that are new in them.
              description: '`cairn explain --since 1h` lists the slowest turns and their causes.'
      - eval_time: 65m
        alertname: CairnCheckpointsEvicted
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: 20% of the turns on m find their checkpoint evicted.
              description: Raise checkpoints.capacityPerWorker, or add decode replicas.

  - name: passes that keep failing count, and one failure does not
    interval: 1m
    input_series:
      - {series: 'cairn_operator_passes_total{kind="Team", result="api_error"}', values: 0+12x20}
      - {series: 'cairn_operator_passes_total{kind="ModelDeployment", result="api_error"}', values: 0 1+0x20}
      - {series: 'cairn_operator_passes_total{kind="ModelDeployment", result="ok"}', values: 0+12x20}
    alert_rule_test:
      - {eval_time: 14m, alertname: CairnOperatorFailing}
      - eval_time: 17m
        alertname: CairnOperatorFailing
        exp_alerts:
          - exp_labels: {severity: warning, kind: Team}
            exp_annotations:
              summary: The operator's passes over a Team keep failing.
              description: Its log names the resource and the cause.

  - name: a change of reason does not restart the wait, and a model that is scaled to zero is left alone
    interval: 1m
    input_series:
      - series: cairn_operator_condition{kind="ModelDeployment", resource="a/m", condition="Degraded", reason="ImageUnavailable"}
        values: 1+0x6 stale
      - series: cairn_operator_condition{kind="ModelDeployment", resource="a/m", condition="Degraded", reason="CrashLoop"}
        values: _x7 1+0x30
      - series: cairn_operator_condition{kind="ModelDeployment", resource="a/off", condition="Degraded", reason="Healthy"}
        values: 0+0x35
      - series: cairn_operator_condition{kind="ModelDeployment", resource="a/off", condition="Ready", reason="ScaledToZero"}
        values: 0+0x35
      - series: cairn_operator_condition{kind="Team", resource="cairn/a", condition="Ready", reason="SecretMissing"}
        values: 0+0x35
      - series: cairn_operator_condition{kind="Team", resource="cairn/b", condition="Ready", reason="Active"}
        values: 1+0x35
    alert_rule_test:
      - {eval_time: 9m, alertname: CairnDeploymentDegraded}
      - {eval_time: 29m, alertname: CairnResourceNotReady}
      - eval_time: 11m
        alertname: CairnDeploymentDegraded
        exp_alerts:
          - exp_labels: {severity: warning, resource: a/m}
            exp_annotations:
              summary: The ModelDeployment a/m is degraded.
              description: '`kubectl describe mdep` has the cause.'
      - eval_time: 31m
        alertname: CairnResourceNotReady
        exp_alerts:
          - exp_labels: {severity: warning, kind: Team, resource: cairn/a}
            exp_annotations:
              summary: The Team cairn/a is not ready.
              description: '`kubectl describe` has the cause.'
