# Has KEDA size the Deployment `vllm` as the gateways of kubernetes.yaml ask. See docs/scaling.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  # Use 0 only with wait_for_replica or a fallback.
  minReplicaCount: 1
  maxReplicaCount: 16
  pollingInterval: 10
  # The gauge has already waited before it falls, so neither KEDA nor the HPA needs to wait long.
  cooldownPeriod: 60
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 0
          policies: [{type: Pods, value: 16, periodSeconds: 15}]
        scaleDown:
          stabilizationWindowSeconds: 30
          # The conversations of a replica that stops are computed again by the others.
          policies: [{type: Pods, value: 1, periodSeconds: 30}]
  triggers:
    - type: prometheus
      # With a threshold of 1, the number of replicas is the query's value.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring.svc:9090
        # Gateways that share a store each answer for the whole pool.
        query: max(hopwise_replicas_wanted{pool="main"})
        threshold: "1"
        # No series is an error, which leaves the fleet as it is. By default it would read as zero.
        ignoreNullValues: "false"
