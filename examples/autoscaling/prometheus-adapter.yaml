# Values for the prometheus-adapter chart. They give hpa.yaml the requests that a model's decode workers serve or
# have waiting, over all routers.
prometheus:
  url: http://prometheus-operated.monitoring.svc
  port: 9090
rules:
  default: false
  external:
    - seriesQuery: cairn_worker_active_requests{role="decode"}
      # The series are in Cairn's namespace, and the HPA is in the model's.
      resources: {namespaced: false}
      name: {as: cairn_decode_requests}
      metricsQuery: >-
        sum by (model) (
          avg_over_time(cairn_worker_active_requests{role="decode",<<.LabelMatchers>>}[2m])
          + avg_over_time(cairn_worker_queued_requests{role="decode",<<.LabelMatchers>>}[2m])
        )
