# Scales the workers of dyn.yaml with KEDA. It needs a Prometheus that scrapes each frontend pod once.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: dyn-worker
spec:
  scaleTargetRef: {name: dyn-worker}
  minReplicaCount: 1 # A frontend forgets a model that has no worker in etcd.
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 120} # at least twice a worker's start
  triggers:
    - type: prometheus
      metricType: AverageValue # With a threshold of 1, the query's value is the number of pods.
      metadata:
        serverAddress: http://prometheus:9090
        # Each frontend reports the workers that its own requests need.
        query: sum(dyn_wanted_workers{model="HuggingFaceTB/SmolLM2-135M-Instruct"})
        threshold: "1"
