# Scales the decode pool of the ModelDeployment qwen. Put it in the same namespace, and leave decode.replicas out of
# the ModelDeployment, or each `kubectl apply` undoes the scaling.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: qwen
spec:
  scaleTargetRef: {apiVersion: serving.cairn.dev/v1alpha1, kind: ModelDeployment, name: qwen}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: cairn_decode_requests  # from prometheus-adapter.yaml
          selector:
            matchLabels: {model: qwen}  # the served name
        # Requests for each worker. Keep it below what one serves at once, because a new one takes minutes to load.
        target: {type: AverageValue, averageValue: "16"}
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 2, periodSeconds: 300}]
    # The conversations of a worker that stops are moved, which is work for the others.
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
