# A Prometheus rule file. The chart wraps it in a PrometheusRule; without the Prometheus operator, load it as it is.
groups:
  - name: cairn-serving
    rules:
      - alert: CairnRoutersDown
        expr: absent(cairn_redis_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router reports metrics.
          description: The endpoint is down, or Prometheus cannot reach port 9090 of the routers.
      - alert: CairnModelDown
        # The hour spares a model that is still loading for the first time. A pod that is gone or has no node leaves no
        # series, so then only the 503s tell its model from one that was deleted.
        expr: |
          max by (model) (max_over_time(cairn_worker_ready{role="decode"}[1h])) == 1
          and (
            max by (model) (cairn_worker_ready{role="decode"})
            or sum by (model) (rate(cairn_requests_total{status="503"}[5m])) > 0
          )
          unless max by (model) (cairn_worker_ready{role="decode"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No decode worker of {{ $labels.model }} answers.
          description: The status of its ModelDeployment has the cause.
      - alert: CairnRequestsFailing
        expr: |
          sum by (model) (rate(cairn_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(cairn_requests_total{status!="429"}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail.'
          description: The routers' logs have the cause of each, under its request id.
      - alert: CairnRedisDown
        expr: min(cairn_redis_up or cairn_operator_catalog_published) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A router or the operator cannot reach Redis.
          description: Each router counts quotas for itself, no reasoning is restored, and no rollout goes on.
      - alert: CairnQueueLong
        expr: histogram_quantile(0.95, sum by (model, le) (rate(cairn_queue_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits more than 10 s for a worker of {{ $labels.model }}.
          description: Add decode replicas, or lower the concurrentRequests of the busiest team.
      - alert: CairnTeamRefused
        expr: |
          sum by (team, limit) (rate(cairn_refusals_total[5m]))
          / on (team) group_left sum by (team) (rate(cairn_requests_total[5m])) > 0.1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: The limit {{ $labels.limit }} refuses {{ $value | humanizePercentage }} of the requests of {{ $labels.team }}.
          description: Raise the limit in the Team. If it is the queue, add decode replicas.

  - name: cairn-cache
    rules:
      - alert: CairnWaitingForSeenTokens
        # The second half spares a model whose few misses cost next to nothing.
        expr: |
          sum by (model) (rate(cairn_waited_tokens_total{turn!="first"}[30m]))
          / sum by (model) (rate(cairn_floor_tokens_total{turn!="first"}[30m])) > 2
          and sum by (model) (rate(cairn_waited_tokens_total{turn!="first"}[30m])) > 50
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Turns on {{ $labels.model }} wait for {{ $value | printf "%.1f" }} times the tokens that are new in them.
          description: '`cairn explain --since 1h` lists the slowest turns and their causes.'
      - alert: CairnCheckpointsEvicted
        expr: |
          sum by (model) (rate(cairn_cache_causes_total{cause="evicted"}[30m]))
          / sum by (model) (rate(cairn_cache_causes_total{cause!="first-turn"}[30m])) > 0.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the turns on {{ $labels.model }} find their checkpoint evicted.'
          description: Raise checkpoints.capacityPerWorker, or add decode replicas.

  - name: cairn-operator
    rules:
      - alert: CairnOperatorDown
        expr: absent(cairn_operator_catalog_published)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No leading operator reports metrics.
          description: While it is down, routers learn of no new worker and no revoked key.
      - alert: CairnOperatorFailing
        expr: sum by (kind) (rate(cairn_operator_passes_total{result!="ok"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator's passes over a {{ $labels.kind }} keep failing.
          description: Its log names the resource and the cause.
      # These two leave the reason out, because a change of reason would restart the wait.
      - alert: CairnDeploymentDegraded
        expr: max by (resource) (cairn_operator_condition{condition="Degraded"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The ModelDeployment {{ $labels.resource }} is degraded.
          description: '`kubectl describe mdep` has the cause.'
      - alert: CairnResourceNotReady
        expr: |
          max by (kind, resource) (cairn_operator_condition{condition="Ready", reason!~"ScaledToZero|Downloading"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} {{ $labels.resource }} is not ready.
          description: '`kubectl describe` has the cause.'
